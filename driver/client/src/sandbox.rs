//! A handle to one generation of one sandbox.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use berth_model::call::{Call, Envelope};
use berth_model::ledger::Fate;
use berth_model::{
    Capability, ChannelInfo, ChannelState, Close, CloseReason, Code, Error, Happening, Name, Port, Position, ProcessId,
    ProcessInfo, Protocol, Refusal, Result, SandboxInfo, Side, State, Stats, Status, View,
};
use berth_protocol::{Frame, FrameError, Message};
use berth_runtime::fd::Fd;
use berth_runtime::link::{Link, LinkError};
use berth_store::output::{Replay, Times};
use berth_store::{LedgerFile, RotatingFile, SandboxFolder, random};
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio::time::timeout;
use tracing::debug;

use crate::events::Events;
use crate::keeper::Keeper;
use crate::process::{Exec, Process};
use crate::tunnel::Tunnel;
use crate::{connection, tunnel};

/// A keeper that takes longer than this to describe itself counts as unresponsive.
const STATUS_TIMEOUT: Duration = Duration::from_millis(1500);
/// What a keeper may take from removing its socket to its end.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// It never reaches a later generation, or another sandbox of the same name: those give [`Refusal::Stale`].
#[derive(Debug, Clone)]
pub struct Sandbox {
    pub(crate) folder: SandboxFolder,
    pub(crate) id: String,
    pub(crate) generation: u64,
    pub(crate) _tether: Option<Fd>,
}

impl Sandbox {
    pub(crate) fn new(folder: SandboxFolder, id: String, generation: u64, tether: Option<Fd>) -> Self {
        Self { folder, id, generation, _tether: tether }
    }

    pub(crate) fn open(folder: SandboxFolder) -> Result<Self> {
        let id = folder.spec()?.id;
        let generation = folder.written_status()?.generation;
        Ok(Self::new(folder, id, generation, None))
    }

    pub fn name(&self) -> &Name {
        self.folder.name()
    }

    /// Tells it from any other that has had its name.
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        self.id == other.id && self.generation == other.generation
    }

    /// The stored status, if it is still this generation's.
    pub(crate) fn stored_status(&self) -> Result<Status> {
        let status = self.folder.status()?;
        if self.folder.spec()?.id == self.id && status.generation == self.generation {
            Ok(status)
        } else {
            Err(Refusal::Stale(self.generation).into())
        }
    }

    /// Refuses what this generation's keeper is too old for.
    pub fn require(&self, capability: Capability) -> Result {
        if self.stored_status()?.protocol.has(capability) {
            Ok(())
        } else {
            Err(Error::outdated(self.name(), capability.name()))
        }
    }

    /// Only once it has booted is its agent known.
    pub(crate) async fn require_of_guest(&self, capability: Capability) -> Result {
        self.ready().await?;
        self.require(capability)
    }

    pub(crate) async fn call(&self, call: Call) -> Result<Link> {
        let Some(mut link) = connection::connect(&self.folder).await? else {
            return Err(self.why_nobody_listens().await.unwrap_or_else(|error| error));
        };
        let envelope = Envelope::new(self.id.clone(), self.generation, call);
        match link.send(envelope.frame().map_err(io::Error::from)?).await {
            Err(LinkError::Frame(FrameError::Oversized { .. })) => {
                Err(Error::new(Code::LimitReached, "the command and its environment exceed the limit of 2 MiB"))
            }
            // Any other failure shows when the answer is read, and there may be a refusal to read first.
            _ => Ok(link),
        }
    }

    async fn why_nobody_listens(&self) -> Result<Error> {
        let name = self.name().clone();
        // A keeper that is on its way out removes its socket first.
        let is_up = !matches!(self.stored_status()?.state, State::Starting | State::Stopped | State::Crashed);
        if is_up && timeout(EXIT_TIMEOUT, self.ended()).await.is_err() {
            let remedy = format!("run `berth stop {name}` and `berth start {name}`");
            return Ok(Error::new(Code::Damaged, format!("the socket of sandbox {name} has been deleted; {remedy}")));
        }
        let Status { state, reason, .. } = self.stored_status()?;
        Ok(Error::NotRunning { name, state, reason })
    }

    pub(crate) async fn ask<T: DeserializeOwned>(&self, call: Call) -> Result<T> {
        connection::answer(&mut self.call(call).await?, self.name()).await
    }

    /// `None` if the keeper has ended, so that the files have the answer.
    pub(crate) async fn ask_if_running<T: DeserializeOwned>(&self, call: Call) -> Result<Option<T>> {
        match self.ask(call).await {
            Err(Error::NotRunning { .. } | Error::Disconnected { .. }) => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// The sandbox as it is now. `running` means that its agent has just answered.
    pub async fn info(&self) -> Result<SandboxInfo> {
        let status = match timeout(STATUS_TIMEOUT, self.ask(Call::Status)).await {
            Ok(Ok(status)) => status,
            Ok(Err(Error::NotRunning { .. } | Error::Disconnected { .. })) | Err(_) => self.status_without_keeper()?,
            Ok(Err(error)) => return Err(error),
        };
        Ok(SandboxInfo::new(self.folder.spec()?, status))
    }

    fn status_without_keeper(&self) -> Result<Status> {
        let status = self.stored_status()?;
        if matches!(status.state, State::Running | State::Paused) {
            return Ok(Status {
                state: State::Unresponsive,
                reason: Some("the keeper does not answer".into()),
                ..status
            });
        }
        Ok(status)
    }

    /// Waits out a boot. It fails if the sandbox has ended or is ending.
    pub async fn ready(&self) -> Result {
        self.ask(Call::Ready).await
    }

    /// Starts a process, unless its id names one already, and follows it from its first byte.
    pub async fn spawn(&self, exec: Exec) -> Result<Process> {
        let view = View::Follow { from: Position::START, input: exec.spec.stdin };
        self.start(exec, view).await
    }

    /// Starts a process and leaves it to itself.
    pub async fn spawn_detached(&self, exec: Exec) -> Result<ProcessId> {
        Ok(self.start(exec, View::Nothing).await?.id().clone())
    }

    /// As [`Sandbox::spawn`], with any view.
    pub async fn start(&self, Exec { id, spec, on_disconnect }: Exec, view: View) -> Result<Process> {
        let durable = id.is_some();
        let id = id.unwrap_or_else(|| random::hex::<6>().parse().expect("hexadecimal digits are an id"));
        self.open_process(&id, Call::Start { id: id.clone(), durable, spec, view, on_disconnect }).await
    }

    pub(crate) async fn open_process(&self, id: &ProcessId, call: Call) -> Result<Process> {
        let asked = match &call {
            Call::Start { view, .. } | Call::Attach { view, .. } => *view,
            _ => View::Nothing,
        };
        Process::open(self.name().clone(), id.clone(), asked, self.call(call).await?).await
    }

    /// Opens a channel to a process. It works after the VM has ended too, for what outlasts that.
    pub async fn attach(&self, id: &ProcessId, view: View) -> Result<Process> {
        match self.open_process(id, Call::Attach { id: id.clone(), view }).await {
            Err(Error::NotRunning { .. }) => {}
            // The keeper is on its way out.
            Err(Error::ChannelLost { close, .. })
                if close.reason != CloseReason::Unanswered && close.by == Side::Host =>
            {
                self.ended().await?;
            }
            process => return process,
        }
        self.attach_to_stored(id, view).await
    }

    async fn attach_to_stored(&self, id: &ProcessId, view: View) -> Result<Process> {
        let ledger = LedgerFile::load(&self.folder.ledger())?;
        let record = ledger.get(id).ok_or_else(|| Refusal::NoSuchProcess(id.clone()))?;
        let replay = Replay::new(&self.folder, record, view);
        // Its process is not lost, and more of it is to come.
        if record.fate == Fate::Running && self.folder.is_suspended() && (view != View::Kept || replay.is_err()) {
            return Err(self.why_nobody_listens().await?);
        }
        let replay = replay?;
        let (near, far) = std::os::unix::net::UnixStream::pair()?;
        tokio::spawn(send_replay(replay, Link::new(Fd::new(far)?)));
        Process::open(self.name().clone(), id.clone(), view, Link::new(Fd::new(near)?)).await
    }

    /// When the host got each part of a process's output, as far as it has recorded that.
    pub fn output_times(&self, id: &ProcessId) -> Result<Times> {
        Times::read(self.folder.path(), id)
    }

    /// Signals a process's group, and returns once the guest has done so.
    pub async fn signal(&self, id: &ProcessId, signal: u8) -> Result {
        self.ask(Call::Signal { id: id.clone(), signal }).await
    }

    pub async fn processes(&self) -> Result<Vec<ProcessInfo>> {
        if let Some(processes) = self.ask_if_running(Call::Processes).await? {
            return Ok(processes);
        }
        let mut ledger = LedgerFile::load(&self.folder.ledger())?;
        if !self.folder.is_suspended() {
            ledger.reconcile(&[]);
        }
        Ok(ledger.records().into_iter().map(ProcessInfo::from).collect())
    }

    /// The open channels, and with `all` the closed ones that the event log still has, oldest first.
    pub async fn channels(&self, all: bool) -> Result<Vec<ChannelInfo>> {
        let open: Option<Vec<ChannelInfo>> = self.ask_if_running(Call::Channels).await?;
        let running_generation = open.is_some().then_some(self.generation);
        let mut by_id: HashMap<_, _> =
            open.into_iter().flatten().map(|channel| (channel.id.clone(), channel)).collect();
        let events = if all { self.folder.events()? } else { Vec::new() };
        for event in events {
            match event.what {
                Happening::ChannelOpened(channel) => {
                    by_id.entry(channel.id.clone()).or_insert(channel);
                }
                Happening::ChannelClosed(channel) => {
                    by_id.insert(channel.id.clone(), channel);
                }
                _ => {}
            }
        }
        let mut channels: Vec<_> = by_id.into_values().collect();
        for channel in &mut channels {
            if channel.state != ChannelState::Closed && Some(channel.generation) != running_generation {
                channel.mark_closed(&Close::new(CloseReason::SandboxCrashed, Side::Host).because(Status::KEEPER_DIED));
            }
        }
        channels.sort_by_key(|channel| (channel.generation, channel.id.len(), channel.id.clone()));
        Ok(channels)
    }

    /// The event log. With `follow` it goes on until this generation ends.
    pub async fn events(&self, follow: bool) -> Result<Events> {
        if follow {
            match self.call(Call::Events).await {
                Err(Error::NotRunning { .. }) => {}
                link => return Ok(Events::followed(self.folder.clone(), link?)),
            }
        }
        Events::stored(self.folder.clone())
    }

    pub async fn stats(&self) -> Result<Stats> {
        self.ask(Call::Stats).await
    }

    /// The guest kernel's log; or, if the guest cannot give that, what it wrote to its console.
    pub async fn console(&self) -> Result<String> {
        match self.ask(Call::KernelLog).await {
            Ok(log) => Ok(log),
            Err(error) => {
                debug!(%error, "the guest cannot give its log");
                Ok(String::from_utf8_lossy(&RotatingFile::read(&self.folder.console_log())?).into())
            }
        }
    }

    /// What this sandbox's keepers and vmms have logged. It is read from the disk, so a stalled keeper does not matter.
    pub fn keeper_log(&self) -> Result<String> {
        self.require(Capability::KeeperLog)?;
        Ok(String::from_utf8_lossy(&RotatingFile::read(&self.folder.keeper_log())?).into())
    }

    pub async fn pause(&self) -> Result {
        self.ask(Call::Pause(true)).await
    }

    pub async fn resume(&self) -> Result {
        self.ask(Call::Pause(false)).await
    }

    /// Waits until this generation's keeper has ended.
    pub async fn ended(&self) -> Result {
        let Some(keeper) = Keeper::find(&self.folder)? else { return Ok(()) };
        match self.stored_status() {
            // That keeper is a later generation's.
            Err(Error::Refused(Refusal::Stale(_))) => Ok(()),
            _ => keeper.ended().await,
        }
    }

    /// Listens on the host until the result is dropped or this generation ends.
    pub async fn forward(&self, port: Port) -> Result<Forward> {
        if !port.transport.is_tcp() {
            self.require(Capability::Udp)?;
        }
        let mut link = self.call(Call::Forward(port)).await?;
        Ok(Forward { address: connection::answer(&mut link, self.name()).await?, link })
    }

    /// A TCP connection to a port in the guest. If it is reset or the sandbox ends, a read fails.
    pub async fn connect(&self, port: u16) -> Result<UnixStream> {
        Ok(tunnel::resettable(self.open_stream(Call::Connect { port }).await?)?)
    }

    /// As [`Sandbox::connect`], for a caller that has a stream of its own to join to it.
    pub async fn tunnel(&self, port: u16) -> Result<Tunnel> {
        Ok(Tunnel(self.open_stream(Call::Connect { port }).await?))
    }

    /// A connection to the guest's SSH server, which accepts the user's own key.
    pub async fn connect_ssh(&self) -> Result<UnixStream> {
        self.folder.mend_known_host()?;
        Ok(tunnel::plain(self.open_stream(Call::Ssh { authorized: self.folder.ssh().identity()? }).await?)?)
    }

    async fn open_stream(&self, call: Call) -> Result<Link> {
        let mut link = self.call(call).await?;
        match link.next().await {
            Ok(Frame::Message(Message::Accepted)) => Ok(link),
            Ok(Frame::Message(Message::Refused(refusal))) => Err(refusal.into()),
            other => Err(Error::Disconnected { sandbox: self.name().clone(), close: connection::unexpected(other) }),
        }
    }

    /// For tests of debug builds: ends a supervised task of the keeper or the agent.
    pub async fn sabotage(&self, task: &str, in_guest: bool, panic: bool) -> Result {
        self.ask(Call::Sabotage { task: task.into(), in_guest, panic }).await
    }
}

/// The reader learns of a failure as a lost channel.
async fn send_replay(mut replay: Replay, mut reader: Link) {
    reader.writer.set_version(Protocol::current().version);
    loop {
        let sent = match replay.next_frame() {
            Ok(Some(frame)) => reader.send(frame).await,
            Ok(None) => return,
            Err(error) => {
                return reader.writer.send_now(Close::new(CloseReason::Disconnected, Side::Host).because(error));
            }
        };
        if let Err(error) = sent {
            return debug!(%error, "the reader of stored output has left");
        }
    }
}

#[derive(Debug)]
pub struct Forward {
    pub address: SocketAddr,
    link: Link,
}

impl Forward {
    /// Waits until the keeper stops listening, and tells why.
    pub async fn closed(mut self) -> Close {
        connection::unexpected(self.link.next().await)
    }
}
