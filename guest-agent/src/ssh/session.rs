//! A session channel: a shell, a command or SFTP, treated as `sshd` treats it.
//!
//! A message to the client fails only once it has left. That ends `requests` too, and is recorded from there.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use berth_protocol::accounts::User;
use berth_protocol::{Close, CloseReason, ExitStatus, Refusal, Side, WindowSize};
use berth_runtime::fd::Fd;
use berth_runtime::relay::Chunks;
use nix::sys::signal::Signal;
use nix::sys::termios::{
    InputFlags, LocalFlags, OutputFlags, SetArg, SpecialCharacterIndices as Key, tcgetattr, tcsetattr,
};
use russh::server::{Handle, Msg};
use russh::{Channel, ChannelMsg, ChannelReadHalf, ChannelWriteHalf, Pty, Sig};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tracing::warn;

use super::connection::{Connection, Record};
use crate::children::{self, Child, Command, Terminal};
use crate::helper::HELPER;

pub enum Job {
    Shell,
    Command(Vec<u8>),
    Sftp,
}

pub enum Request {
    Env(String, String),
    Terminal(WindowSize, Vec<(Pty, u32)>),
    Start(Job),
    Resize(WindowSize),
    Signal(Sig),
}

/// `requests` ends when the client closes the channel or leaves.
pub async fn run(
    connection: Arc<Connection>,
    client: Handle,
    channel: Channel<Msg>,
    user: User,
    mut requests: mpsc::Receiver<Request>,
) {
    let (mut env, mut terminal) = (Vec::new(), None);
    let job = loop {
        match requests.recv().await {
            Some(Request::Env(name, value)) if env.len() < 256 => env.push((name, value)),
            Some(Request::Terminal(size, modes)) => terminal = open_terminal(size, &modes),
            Some(Request::Resize(size)) => {
                if let Some(Terminal { slave, .. }) = &terminal {
                    children::resize(slave, size);
                }
            }
            Some(Request::Start(job)) => break job,
            Some(_) => {}
            None => return,
        }
    };
    let record = connection.record(&match &job {
        Job::Shell => "shell".into(),
        Job::Command(command) => format!("exec {}", String::from_utf8_lossy(command)),
        Job::Sftp => "sftp".into(),
    });
    let (input, output) = channel.split();
    let close = match connection.agent.children.start(command(&connection, job, user, env, terminal)).await {
        Ok(child) => {
            let cgroup = child.cgroup.clone();
            let terminal = child.stderr.is_none().then(|| child.stdout.clone());
            let obey = obey(requests, child.pid, terminal);
            // Dropping the streams hangs up a terminal and breaks the pipes; nothing is killed.
            let close = tokio::select! {
                status = attend(child, input, &output, &record) => {
                    report(&client, &output, status).await;
                    Close::new(CloseReason::Exited, Side::Guest).because(format_args!("status {}", status.code()))
                }
                () = obey => Close::new(CloseReason::Disconnected, Side::Client),
            };
            connection.agent.children.release(cgroup);
            close
        }
        Err(refusal) => {
            let _ = output.extended_data_bytes(1, format!("berth: {refusal}\r\n")).await;
            let _ = output.exit_status(if matches!(refusal, Refusal::NotFound(_)) { 127 } else { 126 }).await;
            Close::new(CloseReason::Refused, Side::Guest).because(refusal)
        }
    };
    record.close(close);
    let _ = output.close().await;
}

/// Passes the client's resizes and signals on to a running child.
async fn obey(mut requests: mpsc::Receiver<Request>, pid: i32, terminal: Option<Fd>) {
    while let Some(request) = requests.recv().await {
        match (request, &terminal) {
            (Request::Resize(size), Some(terminal)) => children::resize(terminal, size),
            (Request::Signal(name), _) => {
                if let Some(signal) = number(name) {
                    children::signal_group(pid, signal as i32);
                }
            }
            _ => {}
        }
    }
}

fn command(
    connection: &Connection,
    job: Job,
    user: User,
    asked: Vec<(String, String)>,
    terminal: Option<Terminal>,
) -> Command {
    // The account of an image's service user often has no usable shell, and its owner still wants in.
    let usable =
        Path::new(&user.shell).exists() && !user.shell.ends_with("/nologin") && !user.shell.ends_with("/false");
    let shell = if usable { user.shell.as_str() } else { "/bin/sh" };
    let name = shell.rsplit('/').next().unwrap_or(shell);
    let (program, argv) = match job {
        Job::Shell => (shell, vec![format!("-{name}").into()]),
        Job::Command(command) => (shell, vec![name.into(), "-c".into(), command]),
        Job::Sftp => (HELPER, vec!["berth-sftp".into(), "sftp".into()]),
    };
    let login = user.name.clone().unwrap_or(user.uid.to_string());
    let mut env = vec![("USER", login.clone()), ("LOGNAME", login), ("SHELL", shell.into())];
    env.extend([("SSH_CONNECTION", "127.0.0.1 0 127.0.0.1 22".into()), ("SSH_CLIENT", "127.0.0.1 0 22".into())]);
    env.extend(
        terminal
            .iter()
            .flat_map(|terminal| nix::unistd::ttyname(&terminal.slave))
            .map(|path| ("SSH_TTY", path.display().to_string())),
    );
    let home = Some(user.home.clone()).filter(|home| Path::new(home).is_dir());
    Command {
        program: program.into(),
        argv,
        env: env.into_iter().map(|(name, value)| (name.into(), value)).chain(asked).collect(),
        workdir: connection.agent.children.defaults.lock().workdir.clone().or(home).unwrap_or("/".into()),
        user,
        terminal,
        stdin: true,
    }
}

/// Moves the child's bytes until it has exited and its output has ended.
async fn attend(
    child: Child,
    mut input: ChannelReadHalf,
    output: &ChannelWriteHalf<Msg>,
    record: &Record,
) -> ExitStatus {
    let Child { mut stdin, stdout, stderr, mut exit, .. } = child;
    let send = async |data: Vec<u8>, is_stderr: bool| {
        record.bytes_out.fetch_add(data.len() as u64, Relaxed);
        if is_stderr { output.extended_data_bytes(1, data).await } else { output.data_bytes(data).await }.is_ok()
    };
    let pump = async |source: &Fd, is_stderr| {
        let mut chunks = Chunks::default();
        while let Some(data) = chunks.read(source).await.ok().filter(|data| !data.is_empty())
            && send(data, is_stderr).await
        {}
    };
    let feed = async {
        while let Some(message) = input.wait().await {
            match (message, &mut stdin) {
                (ChannelMsg::Data { data }, Some(sink)) => {
                    record.bytes_in.fetch_add(data.len() as u64, Relaxed);
                    if sink.write_all(&data).await.is_err() {
                        stdin = None;
                    }
                }
                (ChannelMsg::Eof, _) => stdin = None,
                _ => {}
            }
        }
        std::future::pending().await
    };
    let finish = async {
        let status = if let Some(stderr) = &stderr {
            tokio::join!(pump(&stdout, false), pump(stderr, true));
            exit.await
        } else {
            // A terminal's session ends with its leader, whatever still holds the terminal.
            let mut chunks = Chunks::default();
            let status = loop {
                tokio::select! {
                    biased;
                    status = &mut exit => break status,
                    data = chunks.read(&stdout) => match data {
                        Ok(data) if !data.is_empty() => _ = send(data, false).await,
                        _ => break exit.await,
                    },
                }
            };
            if let rest @ [_, ..] = &children::drain(&stdout)[..] {
                send(rest.into(), false).await;
            }
            status
        };
        status.unwrap_or_default()
    };
    tokio::select! {
        status = finish => status,
        never = feed => never,
    }
}

async fn report(client: &Handle, output: &ChannelWriteHalf<Msg>, status: ExitStatus) {
    let _ = output.eof().await;
    match status.signal.and_then(|signal| Signal::try_from(i32::from(signal)).ok()) {
        Some(signal) => {
            let name = Sig::Custom(signal.as_str().trim_start_matches("SIG").into());
            let _ = client.exit_signal_request(output.id(), name, false, String::new(), String::new()).await;
        }
        None => _ = output.exit_status(status.code().into()).await,
    }
}

fn number(signal: Sig) -> Option<Signal> {
    match signal {
        Sig::Custom(name) => format!("SIG{name}").parse().ok(),
        named => format!("SIG{named:?}").parse().ok(),
    }
}

fn open_terminal(size: WindowSize, modes: &[(Pty, u32)]) -> Option<Terminal> {
    let terminal = Terminal::open(size).inspect_err(|error| warn!(%error, "cannot open a terminal for SSH")).ok()?;
    if let Err(error) = set_modes(&terminal, modes) {
        warn!(%error, "cannot apply an SSH client's terminal settings");
    }
    Some(terminal)
}

/// Copies the client's terminal settings (RFC 4254, section 8).
fn set_modes(terminal: &Terminal, modes: &[(Pty, u32)]) -> nix::Result<()> {
    let mut settings = tcgetattr(&terminal.slave)?;
    for (mode, value) in modes {
        let name = format!("{mode:?}");
        let keys = [
            Key::VINTR,
            Key::VQUIT,
            Key::VERASE,
            Key::VKILL,
            Key::VEOF,
            Key::VSTART,
            Key::VSTOP,
            Key::VSUSP,
            Key::VWERASE,
        ];
        if let Some(key) = keys.into_iter().find(|key| format!("{key:?}") == name) {
            settings.control_chars[key as usize] = if *value == 255 { 0 } else { *value as u8 };
        }
        if let Some(flag) = InputFlags::from_name(&name) {
            settings.input_flags.set(flag, *value != 0);
        } else if let Some(flag) = OutputFlags::from_name(&name) {
            settings.output_flags.set(flag, *value != 0);
        } else if let Some(flag) = LocalFlags::from_name(&name) {
            settings.local_flags.set(flag, *value != 0);
        }
    }
    tcsetattr(&terminal.slave, SetArg::TCSANOW, &settings)
}
