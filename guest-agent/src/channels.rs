//! Serves one vsock connection from the host, which is one channel.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use berth_protocol::channel::{Close, Side};
use berth_protocol::frame::{Frame, FrameError};
use berth_protocol::message::{
    Attached, CopyJob, Message, Position, ProcessId, ProcessSpec, Refusal, Request, Stream, View,
};
use berth_protocol::process::ReaderId;
use berth_runtime::fd::Fd;
use berth_runtime::link::{FrameReader, FrameWriter, Link};
use berth_runtime::relay::{End, relay};
use nix::sys::socket::{VsockAddr, getpeername};
use tokio::net::TcpStream;

use crate::children::{Command, Terminal};
use crate::processes::{self, Handle, Start};
use crate::vsock_buffers::{self, Window};
use crate::{Agent, HELPER, accounts, net, ssh};

/// Frames are gathered up to this size before a write.
const GATHER: usize = 128 << 10;

pub async fn serve(agent: Arc<Agent>, socket: Fd) {
    if !getpeername::<VsockAddr>(socket.as_fd().as_raw_fd()).is_ok_and(|peer| peer.cid() == vsock::VMADDR_CID_HOST) {
        return;
    }
    let mut link = vsock_buffers::link(socket);
    let request = match link.next().await.and_then(|frame| Ok(frame.into_open()?)) {
        Ok(request) => request,
        Err(error) => return link.writer.part(error.blame(Side::Client)),
    };
    let outcome = match request {
        Request::Start { id, spec, view } => {
            let start = Start { timeout: spec.timeout, command: command(&agent, spec), helper: false };
            attach(&agent, &mut link, id, Some(start), view).await.map(drop)
        }
        Request::Attach { id, view } => attach(&agent, &mut link, id, None, view).await.map(drop),
        Request::Copy(job) => copy(&agent, &mut link, job).await,
        Request::Connect { port } => connect(&mut link, port).await,
        Request::Egress { dial, to } => net::egress(&agent, &mut link, dial, to).await,
        Request::Ssh { channel, host_seed, authorized } => {
            ssh::serve(&agent, &mut link, channel, host_seed, authorized).await
        }
    };
    if let Err(refusal) = outcome {
        let _ = link.send(Message::Refused(refusal)).await;
    }
}

fn command(agent: &Agent, spec: ProcessSpec) -> Result<Command, Refusal> {
    let defaults = agent.children.defaults.lock();
    let argv: Vec<Vec<u8>> = spec.argv.into_iter().map(Into::into).collect();
    Ok(Command {
        program: argv.first().cloned().unwrap_or_default(),
        argv,
        env: spec.env,
        workdir: spec.workdir.or(defaults.workdir.clone()).unwrap_or("/".into()),
        user: accounts::find(spec.user.as_ref().unwrap_or(&defaults.user)).map_err(Refusal::other)?,
        terminal: spec.terminal.map(Terminal::open).transpose().map_err(Refusal::other)?,
        stdin: spec.stdin,
    })
}

async fn copy(agent: &Arc<Agent>, link: &mut Link, job: CopyJob) -> Result<(), Refusal> {
    static COPIES: AtomicU64 = AtomicU64::new(0);
    let id = ProcessId::internal(COPIES.fetch_add(1, Ordering::Relaxed));
    let (verb, path, stdin) = match job {
        CopyJob::Pack { source } => ("pack", source, false),
        CopyJob::Unpack { destination } => ("unpack", destination, true),
    };
    let (argv, user) = (vec!["berth-copy".into(), verb.into(), path], accounts::find("0").map_err(Refusal::other)?);
    let command =
        Command { program: HELPER.into(), argv, env: Vec::new(), workdir: "/".into(), user, terminal: None, stdin };
    let start = Start { command: Ok(command), timeout: None, helper: true };
    let helper =
        attach(agent, link, id.clone(), Some(start), View::Follow { from: Position::START, input: stdin }).await?;
    // If the client left early, the helper finds its streams closed, and removes its unfinished file.
    helper.update(|process| process.input_refused());
    helper.close_output(Stream::Stdout);
    helper.until(|process| process.exit()).await;
    agent.processes.forget(&id);
    Ok(())
}

async fn connect(link: &mut Link, port: u16) -> Result<(), Refusal> {
    let own =
        [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into(), berth_protocol::GUEST_IPV4.into(), net::RESOLVER.ip()];
    let addresses = own.map(|address| std::net::SocketAddr::new(address, port));
    let socket = TcpStream::connect(&addresses[..]).await.and_then(Fd::from_tcp);
    let socket = socket.map_err(|error| Refusal::Other(format!("port {port} in the guest: {error}")))?;
    stream(link, socket).await;
    Ok(())
}

/// Accepts a byte-stream channel and joins it to `socket`.
pub async fn stream(link: &mut Link, socket: Fd) {
    if link.send(Message::Accepted).await.is_ok() {
        let window = Window::of(link);
        relay(socket, link, End::Guest, |_, frame| window.note(frame)).await;
    }
}

async fn attach(
    agent: &Arc<Agent>,
    link: &mut Link,
    id: ProcessId,
    start: Option<Start>,
    view: View,
) -> Result<Handle, Refusal> {
    let (process, reader, attached) = processes::open(agent, id, start, view).await?;
    if attached.terminal && matches!(view, View::Follow { from: Position::Natural, .. }) {
        process.redraw();
    }
    let window = Window::of(link);
    let violation = tokio::select! {
        biased;
        () = send(&process, reader, attached, &mut link.writer, &window) => None,
        violation = receive(&process, reader, &mut link.reader, &window) => violation,
    };
    process.update(|process| process.detach(reader));
    violation.into_iter().for_each(|close| link.writer.part(close));
    Ok(process)
}

async fn send(process: &Handle, reader: ReaderId, attached: Attached, writer: &mut FrameWriter, window: &Window) {
    let mut next = Some(Frame::from(Message::Attached(attached)));
    while let Some(frame) = next {
        let last = matches!(frame, Frame::Close(_) | Frame::Message(Message::Exited(_)));
        window.note(&frame);
        if writer.queue(frame).is_err() {
            return;
        }
        next = (writer.backlog() < GATHER).then(|| process.with(|process| process.poll(reader))).flatten().flatten();
        if next.is_none() {
            // What was taken may let the process be read again.
            process.update(|_| {});
            if writer.flush().await.is_err() || last {
                return;
            }
            next = process.until(|process| process.poll(reader)).await;
        }
    }
}

/// Never waits for the process, so a resize is not stuck behind input. Returns what to tell a client that broke the rules.
async fn receive(process: &Handle, reader: ReaderId, frames: &mut FrameReader, window: &Window) -> Option<Close> {
    loop {
        match frames.next().await.inspect(|frame| window.note(frame)).ok()? {
            Frame::Input(data) => {
                if let Err(error) = process.update(|process| process.receive_input(reader, data))? {
                    return Some(Close::violation(Side::Client, error));
                }
            }
            Frame::Message(Message::InputEnd) => process.update(|process| process.end_input(reader))?,
            Frame::Message(Message::Resize(size)) => process.resize(size),
            Frame::Message(Message::CloseOutput(stream)) => {
                process.with(|process| process.ignore(reader, stream));
                process.close_output(stream);
            }
            Frame::Close(_) => return None,
            _ => return Some(Close::violation(Side::Client, FrameError::Unexpected)),
        }
    }
}
