//! A handle to one generation of one sandbox.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use berth_client::{TaskInfo, Times};
use berth_model::ProcessId;
use tokio::net::UnixStream;

use crate::error::Result;
use crate::info::{ChannelInfo, Event, ProcessInfo, SandboxInfo, Stats};
use crate::process::Process;
use crate::released::channel::Close;
use crate::released::name::Name;
use crate::released::network::Port;
use crate::released::process::{Exec, View};

/// It never reaches a later generation, or another sandbox of the same name: those give
/// [`Refusal::Stale`](crate::Refusal::Stale).
#[derive(Debug, Clone)]
pub struct Sandbox {
    pub(crate) inner: berth_client::Sandbox,
    name: Name,
}

impl Sandbox {
    pub(crate) fn new(inner: berth_client::Sandbox) -> Self {
        Self { name: Name(inner.name().clone()), inner }
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    pub fn generation(&self) -> u64 {
        self.inner.generation()
    }

    /// The sandbox as it is now. `running` means that its agent has just answered.
    pub async fn info(&self) -> Result<SandboxInfo> {
        Ok(self.inner.info().await?.into())
    }

    /// Waits out a boot. It fails if the sandbox has ended or is ending.
    pub async fn ready(&self) -> Result {
        Ok(self.inner.ready().await?)
    }

    /// Starts a process, unless its id names one already, and follows it from its first byte.
    pub async fn spawn(&self, exec: Exec) -> Result<Process> {
        Ok(Process(self.inner.spawn(exec.into()).await?))
    }

    /// Starts a process and leaves it to itself.
    pub async fn spawn_detached(&self, exec: Exec) -> Result<ProcessId> {
        Ok(self.inner.spawn_detached(exec.into()).await?)
    }

    /// Opens a channel to a process. It works after the VM has ended too, for what outlasts that.
    pub async fn attach(&self, id: &ProcessId, view: View) -> Result<Process> {
        Ok(Process(self.inner.attach(id, view.into()).await?))
    }

    /// Signals a process's group, and returns once the guest has done so.
    pub async fn signal(&self, id: &ProcessId, signal: u8) -> Result {
        Ok(self.inner.signal(id, signal).await?)
    }

    /// Signals all that a process has started, also after its exit. After SIGKILL it returns once they are gone.
    pub async fn signal_tree(&self, id: &ProcessId, signal: u8) -> Result {
        Ok(self.inner.signal_tree(id, signal).await?)
    }

    /// Kills all of a process, and forgets its status and its output, so that its id can start another.
    pub async fn retire(&self, id: &ProcessId) -> Result {
        Ok(self.inner.retire(id).await?)
    }

    /// The Linux processes in the guest, up to 4,096.
    pub async fn tasks(&self) -> Result<Vec<TaskInfo>> {
        Ok(self.inner.tasks().await?)
    }

    /// When the host got each part of a process's output, as far as it has recorded that.
    pub fn output_times(&self, id: &ProcessId) -> Result<Times> {
        Ok(self.inner.output_times(id)?)
    }

    /// Saves its memory beside its disk, and ends the VM. [`Berth::start`](crate::Berth::start) goes on from there.
    pub async fn suspend(&self) -> Result {
        Ok(self.inner.suspend().await?)
    }

    pub async fn processes(&self) -> Result<Vec<ProcessInfo>> {
        Ok(self.inner.processes().await?.into_iter().map(Into::into).collect())
    }

    /// The open channels, and with `all` the closed ones that the event log still has, oldest first.
    pub async fn channels(&self, all: bool) -> Result<Vec<ChannelInfo>> {
        Ok(self.inner.channels(all).await?.into_iter().map(Into::into).collect())
    }

    /// The event log. With `follow` it goes on until this generation ends.
    pub async fn events(&self, follow: bool) -> Result<Events> {
        Ok(Events(self.inner.events(follow).await?))
    }

    pub async fn stats(&self) -> Result<Stats> {
        Ok(self.inner.stats().await?.into())
    }

    /// The guest kernel's log; or, if the guest cannot give that, what it wrote to its console.
    pub async fn console(&self) -> Result<String> {
        Ok(self.inner.console().await?)
    }

    /// What this sandbox's keepers and vmms have logged.
    pub fn keeper_log(&self) -> Result<String> {
        Ok(self.inner.keeper_log()?)
    }

    pub async fn pause(&self) -> Result {
        Ok(self.inner.pause().await?)
    }

    pub async fn resume(&self) -> Result {
        Ok(self.inner.resume().await?)
    }

    /// Ends the processes, politely for `grace`, and flushes the disk. Returns once the VM is gone.
    pub async fn stop(&self, grace: Duration) -> Result {
        Ok(self.inner.stop(grace).await?)
    }

    /// Waits until this generation's keeper has ended.
    pub async fn ended(&self) -> Result {
        Ok(self.inner.ended().await?)
    }

    /// Listens on the host until the result is dropped or this generation ends.
    pub async fn forward(&self, port: Port) -> Result<Forward> {
        let inner = self.inner.forward(port.into()).await?;
        Ok(Forward { address: inner.address, inner })
    }

    /// A TCP connection to a port in the guest.
    pub async fn connect(&self, port: u16) -> Result<UnixStream> {
        Ok(self.inner.connect(port).await?)
    }

    /// A connection to the guest's SSH server, which accepts the user's own key.
    pub async fn connect_ssh(&self) -> Result<UnixStream> {
        Ok(self.inner.connect_ssh().await?)
    }

    /// Copies by the rules of `docker cp`. `progress` gets the size of each piece that is sent.
    pub async fn copy_in(&self, source: &Path, destination: &Path, progress: impl Fn(usize)) -> Result {
        Ok(self.inner.copy_in(source, destination, progress).await?)
    }

    /// Writes nothing outside `destination`, whatever the guest sends.
    pub async fn copy_out(&self, source: &Path, destination: &Path, progress: impl Fn(usize)) -> Result {
        Ok(self.inner.copy_out(source, destination, progress).await?)
    }

    #[doc(hidden)]
    pub async fn sabotage(&self, task: &str, in_guest: bool, panic: bool) -> Result {
        Ok(self.inner.sabotage(task, in_guest, panic).await?)
    }
}

#[derive(Debug)]
pub struct Forward {
    pub address: SocketAddr,
    inner: berth_client::Forward,
}

impl Forward {
    /// Waits until the keeper stops listening, and tells why.
    pub async fn closed(self) -> Close {
        self.inner.closed().await.into()
    }
}

#[derive(Debug)]
pub struct Events(berth_client::Events);

impl Events {
    pub async fn next(&mut self) -> Result<Option<Event>> {
        Ok(self.0.next().await?.map(Into::into))
    }
}
