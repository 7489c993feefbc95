//! A session channel: a shell, a command or SFTP. Unless it has a name, it is treated as `sshd` treats it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use berth_protocol::accounts::User;
use berth_protocol::{Close, CloseReason, ExitStatus, MAX_DATA, Refusal, SESSION_VARIABLE, Side, Stream};
use berth_runtime::bulk::Bulk;
use berth_runtime::fd::Fd;
use berth_runtime::relay::Chunks;
use russh::server::{Handle, Msg};
use russh::{Channel, ChannelMsg, ChannelReadHalf};
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, oneshot};

use super::client::Client;
use super::connection::Connection;
use super::request::{Job, Login, Request, signal_number};
use super::{named, shell};
use crate::agent::Agent;
use crate::children::{self, Child};

/// `requests` ends when the client closes the channel or leaves.
pub async fn run(
    connection: Arc<Connection>,
    handle: Handle,
    channel: Channel<Msg>,
    (account, user): (String, User),
    mut requests: mpsc::Receiver<Request>,
) {
    let Some(login) = Login::read(account, user, &mut requests).await else { return };
    // A transfer cannot be joined, and a variable that is exported for shells must not break it.
    let name = login.variable(SESSION_VARIABLE).filter(|name| !name.is_empty() && !matches!(login.job, Job::Sftp));
    let record = connection.record(&match (name, &login.job) {
        (Some(name), _) => format!("session {name}"),
        (_, Job::Shell) => "shell".into(),
        (_, Job::Command(command)) => format!("exec {}", String::from_utf8_lossy(command)),
        (_, Job::Sftp) => "sftp".into(),
    });
    let (input, output) = channel.split();
    let client = Client { handle, output, record };
    let served = match name {
        Some(name) => named::serve(&connection.agent, name, &login, &client, input, requests).await,
        None => serve(&connection.agent, &login, &client, input, requests).await,
    };
    let close = match served {
        Ok(close) => close,
        Err(refusal) => client.refuse(refusal).await,
    };
    client.close(close).await;
}

async fn serve(
    agent: &Agent,
    login: &Login,
    client: &Client,
    input: ChannelReadHalf,
    requests: mpsc::Receiver<Request>,
) -> Result<Close, Refusal> {
    let command = shell::command(login, &agent.children.defaults.lock())?;
    let Child { pid, stdin, stdout, stderr, cgroup, exit } = agent.children.start(command).await?;
    let terminal = stderr.is_none().then(|| stdout.clone());
    // Dropping the streams hangs up a terminal and breaks the pipes; nothing is killed.
    let close = tokio::select! {
        Ok(status) = pass_output(stdout, stderr, exit, client) => client.report(status).await,
        never = pass_input(input, stdin, client) => never,
        () = obey(requests, pid, terminal) => Close::new(CloseReason::Disconnected, Side::Client),
    };
    agent.children.release(cgroup);
    Ok(close)
}

/// Passes the client's resizes and signals on to a running child.
async fn obey(mut requests: mpsc::Receiver<Request>, pid: i32, terminal: Option<Fd>) {
    while let Some(request) = requests.recv().await {
        match (request, &terminal) {
            (Request::Resize(size), Some(terminal)) => children::resize(terminal, size),
            (Request::Signal(name), _) => {
                if let Some(signal) = signal_number(name) {
                    children::signal_group(pid, signal as i32);
                }
            }
            _ => {}
        }
    }
}

async fn pass_input(mut input: ChannelReadHalf, mut stdin: Option<Fd>, client: &Client) -> Close {
    while let Some(message) = input.wait().await {
        match (message, &mut stdin) {
            (ChannelMsg::Data { data }, Some(sink)) => {
                client.record.bytes_in.fetch_add(data.len() as u64, Relaxed);
                // The child has closed its input, which is its own affair.
                if sink.write_all(&data).await.is_err() {
                    stdin = None;
                }
            }
            (ChannelMsg::Eof, _) => stdin = None,
            _ => {}
        }
    }
    std::future::pending().await
}

/// Goes on until the child has exited and its output has ended. It fails only if the reaper has died.
async fn pass_output(
    stdout: Fd,
    stderr: Option<Fd>,
    mut exit: oneshot::Receiver<ExitStatus>,
    client: &Client,
) -> Result<ExitStatus, oneshot::error::RecvError> {
    if let Some(stderr) = stderr {
        tokio::join!(pump(&stdout, Stream::Stdout, client), pump(&stderr, Stream::Stderr, client));
        return exit.await;
    }
    // A terminal's session ends with its leader, whatever still holds the terminal.
    let mut chunks = Chunks::default();
    let status = loop {
        tokio::select! {
            biased;
            status = &mut exit => break status,
            data = chunks.read(&stdout) => match data {
                Ok(data) if !data.is_empty() => _ = client.send(Stream::Stdout, data).await,
                _ => break exit.await,
            },
        }
    };
    let rest = children::drain(&stdout);
    if !rest.is_empty() {
        client.send(Stream::Stdout, rest).await;
    }
    status
}

async fn pump(source: &Fd, stream: Stream, client: &Client) {
    let (mut chunks, bulk) = (Chunks::default(), Bulk::default());
    loop {
        match chunks.read(source).await {
            Ok(data) if data.is_empty() => return,
            Ok(data) => {
                bulk.grow_pipe(data.len(), source, MAX_DATA as i32);
                if !client.send(stream, data).await {
                    return;
                }
            }
            Err(error) => return client.notice(&format!("the rest of {stream} is lost: {error}")).await,
        }
    }
}
