//! Serves one vsock connection from the host, which is one channel.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use berth_protocol::{
    Close, Code, CopyJob, Frame, FrameError, Message, Position, ProcessId, ProcessSpec, ReaderId, Refusal, Request,
    Side, Stream, View,
};
use berth_runtime::fd::Fd;
use berth_runtime::link::{FrameReader, FrameWriter, Link};
use berth_runtime::udp::Endpoint;
use nix::sys::socket::{VsockAddr, getpeername};
use tokio::net::TcpStream;
use tracing::{debug, warn};

use crate::agent::Agent;
use crate::children::{Command, Role, Terminal};
use crate::processes::{Handle, Start};
use crate::vsock_buffers::{self, Window};
use crate::{accounts, net, ssh, stream};

/// Frames are gathered up to this size before a write.
const GATHER: usize = 128 << 10;

pub async fn serve(agent: Arc<Agent>, socket: Fd) {
    if !getpeername::<VsockAddr>(socket.as_fd().as_raw_fd()).is_ok_and(|peer| peer.cid() == vsock::VMADDR_CID_HOST) {
        return;
    }
    let mut link = vsock_buffers::link(socket);
    link.writer.set_version(agent.outbox.version());
    let request = match link.next().await.and_then(|frame| Ok(frame.into_open()?)) {
        Ok(request) => request,
        Err(error) => return link.writer.send_now(error.blame(Side::Client)),
    };
    let outcome = match request {
        Request::Start { id, spec, view } => {
            let start = Start { timeout: spec.timeout, command: command(&agent, &id, spec), helper: false };
            attach(&agent, &mut link, id, Some(start), view).await.map(drop)
        }
        Request::Attach { id, view } => attach(&agent, &mut link, id, None, view).await.map(drop),
        Request::Record { id } => record(&agent, &mut link, id).await,
        Request::Copy(job) => copy(&agent, &mut link, job).await,
        Request::Connect { port } => connect(&mut link, port).await,
        Request::Egress { dial, to } => agent.network.egress.serve(&mut link, dial, to).await,
        Request::ConnectUdp { port } => connect_udp(&mut link, port).await,
        Request::EgressUdp { dial } => agent.network.udp.serve(&mut link, dial).await,
        Request::Accept { from, to } => accept(&agent, &mut link, from, to).await,
        Request::AcceptUdp { to } => accept_udp(&agent, &mut link, to).await,
        Request::Ssh { channel, host_seed, authorized } => {
            ssh::serve(&agent, &mut link, channel, host_seed, authorized).await
        }
    };
    if let Err(refusal) = outcome
        && let Err(error) = link.send(Message::Refused(refusal)).await
    {
        debug!(%error, "the keeper left before it was refused");
    }
}

fn command(agent: &Agent, id: &ProcessId, spec: ProcessSpec) -> Result<Command, Refusal> {
    let defaults = agent.children.defaults.lock();
    let argv: Vec<Vec<u8>> = spec.argv.into_iter().map(Into::into).collect();
    let user = accounts::find_or_refuse(spec.user.as_ref().unwrap_or(&defaults.user))?;
    let terminal = spec.terminal.map(Terminal::open).transpose();
    let terminal = terminal.map_err(|error| Refusal::new(Code::GuestFailed, error))?;
    Ok(Command {
        program: argv.first().cloned().unwrap_or_default(),
        argv,
        env: spec.env,
        workdir: spec.workdir.or(defaults.workdir.clone()).unwrap_or("/".into()),
        user,
        terminal,
        stdin: spec.stdin,
        role: if id.is_main() { Role::Main } else { Role::Workload },
    })
}

async fn copy(agent: &Agent, link: &mut Link, job: CopyJob) -> Result<(), Refusal> {
    static COPIES: AtomicU64 = AtomicU64::new(0);
    let id = ProcessId::internal(COPIES.fetch_add(1, Ordering::Relaxed));
    let stdin = job.takes_input();
    let _still = if job.freezes() { Some(agent.freezer.hold(id.clone()).await?) } else { None };
    let start = Start { command: crate::copy::command(agent, job), timeout: None, helper: true };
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
    let own = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into(), berth_protocol::GUEST_IPV4.into()];
    let mut addresses = Vec::from(own.map(|address| SocketAddr::new(address, port)));
    // So `berth smoke` finds a server in any image.
    addresses.extend(Some(net::RESOLVER).filter(|resolver| resolver.port() == port));
    let socket = TcpStream::connect(&addresses[..]).await.and_then(Fd::from_tcp);
    let socket =
        socket.map_err(|error| Refusal::new(Code::ConnectionRefused, format!("port {port} in the guest: {error}")))?;
    stream::join(link, socket).await;
    Ok(())
}

async fn connect_udp(link: &mut Link, port: u16) -> Result<(), Refusal> {
    let endpoint = Endpoint::connect((Ipv4Addr::LOCALHOST, port).into()).await;
    stream::join_flow(link, endpoint.map_err(|error| Refusal::new(Code::GuestFailed, error))?).await;
    Ok(())
}

async fn accept(agent: &Agent, link: &mut Link, from: IpAddr, to: SocketAddr) -> Result<(), Refusal> {
    let refused = |error| Refusal::new(Code::ConnectionRefused, format!("{to} in the guest: {error}"));
    stream::join(link, agent.network.pod().map_err(refused)?.connect(from, to).await.map_err(refused)?).await;
    Ok(())
}

async fn accept_udp(agent: &Agent, link: &mut Link, to: SocketAddr) -> Result<(), Refusal> {
    let failed = |error| Refusal::new(Code::GuestFailed, error);
    stream::join_flow(link, agent.network.pod().map_err(failed)?.connect_udp(to).await.map_err(failed)?).await;
    Ok(())
}

async fn attach(
    agent: &Agent,
    link: &mut Link,
    id: ProcessId,
    start: Option<Start>,
    view: View,
) -> Result<Handle, Refusal> {
    let (process, reader, attached) = agent.processes.open(id, start, view).await?;
    if attached.terminal && matches!(view, View::Follow { from: Position::Natural, .. }) {
        process.redraw();
    }
    link.writer.queue(Message::Attached(attached)).map_err(|error| Refusal::new(Code::GuestFailed, error))?;
    carry(&process, reader, link).await;
    Ok(process)
}

async fn record(agent: &Agent, link: &mut Link, id: ProcessId) -> Result<(), Refusal> {
    let (process, reader, _) = agent.processes.open(id, None, View::Exit).await?;
    process.update(|process| process.record(reader));
    carry(&process, reader, link).await;
    Ok(())
}

async fn carry(process: &Handle, reader: ReaderId, link: &mut Link) {
    let window = Window::of(link);
    let violation = tokio::select! {
        biased;
        () = send(process, reader, &mut link.writer, &window) => None,
        violation = receive(process, reader, &mut link.reader, &window) => violation,
    };
    process.update(|process| process.detach(reader));
    if let Some(close) = violation {
        link.writer.send_now(close);
    }
}

/// It ends early only if the keeper has closed the channel, and that records why.
async fn send(process: &Handle, reader: ReaderId, writer: &mut FrameWriter, window: &Window) {
    let mut waited_for = None;
    loop {
        let mut ended = false;
        while writer.backlog() < GATHER
            && let Some(frame) = waited_for.take().or_else(|| process.with(|process| process.poll(reader)).flatten())
        {
            ended = matches!(frame, Frame::Close(_) | Frame::Message(Message::Exited(_)));
            window.note(&frame);
            if let Err(error) = writer.queue(frame) {
                return warn!(%error, "cannot encode a process's frame");
            }
        }
        // What was taken may let the process be read again.
        process.update(|_| {});
        if writer.flush().await.is_err() || ended {
            return;
        }
        waited_for = process.until(|process| process.poll(reader)).await;
        if waited_for.is_none() {
            return;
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
            Frame::Message(Message::Record) => process.update(|process| process.record(reader))?,
            Frame::Message(Message::Leave) => process.update(|process| process.leave(reader))?,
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
