//! A handle to one generation of one sandbox.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use berth_protocol::frame::{Frame, FrameError};
use berth_protocol::message::Message;
use berth_runtime::fd::Fd;
use berth_runtime::link::{Link, LinkError};
use berth_runtime::relay::{End, relay};
use nix::sys::signal::Signal;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::call::{self, Call, Envelope};
use super::folder::Folder;
use super::history;
use super::info::Status;
use crate::error::{at, invalid};
use crate::stored::{self, Log};
use crate::{
    ChannelInfo, ChannelState, Close, CloseReason, Error, Event, Exec, Happening, Name, Port, Position, Process,
    ProcessId, ProcessInfo, Refusal, Result, SandboxInfo, Side, State, Stats, View, ssh, text,
};

/// A keeper that takes longer than this to describe itself counts as unresponsive.
const STATUS_PATIENCE: Duration = Duration::from_millis(1500);
/// What a stop may take beyond its grace before the keeper is killed.
const STOP_PATIENCE: Duration = Duration::from_secs(90);

/// It never reaches a later generation, or another sandbox of the same name: those give [`Refusal::Stale`].
#[derive(Debug, Clone)]
pub struct Sandbox {
    pub(crate) folder: Folder,
    id: String,
    generation: u64,
    _tether: Option<Fd>,
}

impl Sandbox {
    pub(crate) fn new(folder: Folder, id: String, generation: u64, tether: Option<Fd>) -> Self {
        Self { folder, id, generation, _tether: tether }
    }

    pub(crate) fn open(folder: Folder) -> Result<Self> {
        let (id, generation) = (folder.spec()?.id, folder.written_status()?.generation);
        Ok(Self::new(folder, id, generation, None))
    }

    pub fn name(&self) -> &Name {
        &self.folder.name
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// The stored status, if it is still this generation's.
    fn status(&self) -> Result<Status> {
        let status = self.folder.status()?;
        if self.folder.spec()?.id == self.id && status.generation == self.generation {
            Ok(status)
        } else {
            Err(Refusal::Stale(self.generation).into())
        }
    }

    pub(crate) async fn call(&self, call: Call) -> Result<Link> {
        let folder = self.folder.open()?;
        let path = Folder::short_path(&folder).join("socket");
        let socket = match call::connect_now(&path) {
            // The keeper's queue is full, so this waits for a place in it.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                Fd::new(stored::blocking(|| Ok(std::os::unix::net::UnixStream::connect(path)?)).await?)
            }
            socket => socket,
        };
        let mut link = match socket {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
                let Status { state, reason, .. } = self.status()?;
                return Err(Error::NotRunning { name: self.name().clone(), state, reason });
            }
            socket => Link::new(socket.map_err(at(&self.folder.path))?),
        };
        // Any other failure shows when the answer is read, and there may be a refusal to read first.
        match link.send(Envelope { sandbox: self.id.clone(), generation: self.generation, call }.frame()?).await {
            Err(LinkError::Frame(FrameError::Oversized { .. })) => {
                invalid("the command and its environment exceed the limit of 2 MiB")
            }
            _ => Ok(link),
        }
    }

    pub(crate) async fn ask<T: DeserializeOwned>(&self, call: Call) -> Result<T> {
        call::answer(&mut self.call(call).await?, self.name()).await
    }

    /// `None` if the keeper has ended, so that the files have the answer.
    async fn ask_if_running<T: DeserializeOwned>(&self, call: Call) -> Result<Option<T>> {
        match self.ask(call).await {
            Err(Error::NotRunning { .. } | Error::Disconnected { .. }) => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// The sandbox as it is now. `running` means that its agent has just answered.
    pub async fn info(&self) -> Result<SandboxInfo> {
        let status = match timeout(STATUS_PATIENCE, self.ask(Call::Status)).await {
            Ok(Ok(status)) => status,
            _ => match self.folder.status()? {
                status if matches!(status.state, State::Running | State::Paused) => {
                    Status { state: State::Unresponsive, reason: Some("the keeper does not answer".into()), ..status }
                }
                status => status,
            },
        };
        Ok(SandboxInfo::new(self.folder.spec()?, status))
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

    async fn start(&self, Exec { id, spec, on_disconnect }: Exec, view: View) -> Result<Process> {
        let durable = id.is_some();
        let id = id.unwrap_or_else(|| hex::encode(text::random::<6>()).parse().expect("hexadecimal digits are an id"));
        let link = self.call(Call::Start { id: id.clone(), durable, spec, view, on_disconnect }).await?;
        Process::open(self.name().clone(), id, link).await
    }

    /// Opens a channel to a process. It works after the VM has ended too, for what outlasts that.
    pub async fn attach(&self, id: &ProcessId, view: View) -> Result<Process> {
        let live = async {
            Process::open(self.name().clone(), id.clone(), self.call(Call::Attach { id: id.clone(), view }).await?)
                .await
        };
        match live.await {
            Err(Error::NotRunning { .. }) => {}
            Err(Error::ChannelLost { close, .. })
                if close.reason != CloseReason::Unanswered && close.by == Side::Host =>
            {
                self.ended().await?
            }
            process => return process,
        }
        let record = history::load(&self.folder)?.get(id).cloned().ok_or_else(|| Refusal::NoSuchProcess(id.clone()))?;
        let (near, far) = std::os::unix::net::UnixStream::pair()?;
        let (folder, mut far) = (self.folder.clone(), Link::new(Fd::new(far)?));
        tokio::spawn(async move { history::replay(&folder, &record, view, &mut far).await });
        Process::open(self.name().clone(), id.clone(), Link::new(Fd::new(near)?)).await
    }

    /// Signals a process's group, and returns once the guest has done so.
    pub async fn signal(&self, id: &ProcessId, signal: u8) -> Result {
        self.ask(Call::Signal { id: id.clone(), signal }).await
    }

    pub async fn processes(&self) -> Result<Vec<ProcessInfo>> {
        if let Some(processes) = self.ask_if_running(Call::Processes).await? {
            return Ok(processes);
        }
        let mut ledger = history::load(&self.folder)?;
        ledger.reconcile(&[]);
        Ok(ledger.records().into_iter().map(Into::into).collect())
    }

    /// The open channels, and with `all` the closed ones that the event log still has, oldest first.
    pub async fn channels(&self, all: bool) -> Result<Vec<ChannelInfo>> {
        let live: Option<Vec<ChannelInfo>> = self.ask_if_running(Call::Channels).await?;
        let running = live.is_some().then_some(self.generation);
        let mut channels: HashMap<_, _> =
            live.into_iter().flatten().map(|channel| (channel.id.clone(), channel)).collect();
        for event in if all { self.stored_events()? } else { Vec::new() } {
            match event.what {
                Happening::ChannelClosed(channel) => _ = channels.insert(channel.id.clone(), channel),
                Happening::ChannelOpened(channel) => _ = channels.entry(channel.id.clone()).or_insert(channel),
                _ => {}
            }
        }
        let mut channels: Vec<_> = channels.into_values().collect();
        for orphan in channels
            .iter_mut()
            .filter(|channel| channel.state != ChannelState::Closed && Some(channel.generation) != running)
        {
            orphan.close(&Close::new(CloseReason::SandboxCrashed, Side::Host).because("the keeper died"), None);
        }
        channels.sort_by_key(|channel| (channel.generation, channel.id.len(), channel.id.clone()));
        Ok(channels)
    }

    fn stored_events(&self) -> Result<Vec<Event>> {
        let [older, newer] = Log::parts(&self.folder.events()).map(|path| stored::read_lines(&path));
        Ok([older?, newer?].concat())
    }

    /// The event log. With `follow` it goes on until this generation ends.
    pub async fn events(&self, follow: bool) -> Result<Events> {
        let link = match if follow { Some(self.call(Call::Events).await) } else { None } {
            None | Some(Err(Error::NotRunning { .. })) => None,
            link => link.transpose()?,
        };
        let ready = if link.is_some() { VecDeque::new() } else { self.stored_events()?.into() };
        Ok(Events { sandbox: self.name().clone(), link, ready, partial: Vec::new() })
    }

    pub async fn stats(&self) -> Result<Stats> {
        self.ask(Call::Stats).await
    }

    /// The guest kernel's log; or, if the guest cannot give that, what it wrote to its console.
    pub async fn console(&self) -> Result<String> {
        let saved = || Log::parts(&self.folder.console()).map(|path| std::fs::read(path).unwrap_or_default()).concat();
        Ok(self.ask(Call::KernelLog).await.unwrap_or_else(|_| String::from_utf8_lossy(&saved()).into()))
    }

    pub async fn pause(&self) -> Result {
        self.ask(Call::Pause(true)).await
    }

    pub async fn resume(&self) -> Result {
        self.ask(Call::Pause(false)).await
    }

    /// Ends the processes, politely for `grace`, and flushes the disk. Returns once the VM is gone.
    pub async fn stop(&self, grace: Duration) -> Result {
        let Some(keeper) = self.folder.keeper()? else { return Ok(()) };
        keeper.signal(Signal::SIGCONT);
        let stop = async {
            match self.ask(Call::Stop(grace)).await {
                Err(stale @ Error::Refused(Refusal::Stale(_))) => return Err(stale),
                Ok(()) => {}
                // A keeper of another version still understands this.
                Err(_) => keeper.signal(Signal::SIGTERM),
            }
            Ok(keeper.ended().await?)
        };
        match timeout(grace.saturating_add(STOP_PATIENCE), stop).await {
            Ok(stopped) => stopped,
            Err(_) => {
                keeper.signal(Signal::SIGKILL);
                Ok(keeper.ended().await?)
            }
        }
    }

    /// Waits until this generation's keeper has ended.
    pub async fn ended(&self) -> Result {
        match self.folder.keeper()?.filter(|_| !matches!(self.status(), Err(Error::Refused(_)))) {
            Some(keeper) => Ok(keeper.ended().await?),
            None => Ok(()),
        }
    }

    /// Listens on the host until the result is dropped or this generation ends.
    pub async fn forward(&self, port: Port) -> Result<Forward> {
        let mut link = self.call(Call::Forward(port)).await?;
        Ok(Forward { address: call::answer(&mut link, self.name()).await?, link })
    }

    /// A TCP connection to a port in the guest.
    pub async fn connect(&self, port: u16) -> Result<UnixStream> {
        self.tunnel(Call::Connect { port }).await
    }

    /// A connection to the guest's SSH server, which accepts the user's own key.
    pub async fn connect_ssh(&self) -> Result<UnixStream> {
        self.tunnel(Call::Ssh { authorized: ssh::identity(&self.folder.home)? }).await
    }

    async fn tunnel(&self, call: Call) -> Result<UnixStream> {
        let mut link = self.call(call).await?;
        match link.next().await {
            Ok(Frame::Message(Message::Accepted)) => {}
            Ok(Frame::Message(Message::Refused(refusal))) => return Err(refusal.into()),
            other => return Err(Error::Disconnected { sandbox: self.name().clone(), close: call::unexpected(other) }),
        }
        let (near, far) = UnixStream::pair()?;
        let far = Fd::from_nonblocking(far.into_std()?)?;
        tokio::spawn(async move { relay(far, &mut link, End::Client, |_, _| {}).await });
        Ok(near)
    }

    #[doc(hidden)]
    pub async fn sabotage(&self, task: &str, in_guest: bool, panic: bool) -> Result {
        self.ask(Call::Sabotage { task: task.into(), in_guest, panic }).await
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
        call::unexpected(self.link.next().await)
    }
}

#[derive(Debug)]
pub struct Events {
    sandbox: Name,
    link: Option<Link>,
    ready: VecDeque<Event>,
    partial: Vec<u8>,
}

impl Events {
    pub async fn next(&mut self) -> Result<Option<Event>> {
        while self.ready.is_empty()
            && let Some(link) = &mut self.link
        {
            match call::next_part(link, &self.sandbox).await? {
                Some(part) => self.partial.extend(part),
                None => self.link = None,
            }
            let whole = self.partial.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
            self.ready.extend(
                self.partial[..whole].split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()),
            );
            self.partial.drain(..whole);
        }
        Ok(self.ready.pop_front())
    }
}
