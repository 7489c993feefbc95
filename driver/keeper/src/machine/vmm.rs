//! The real machine: the processes of `berth-vmm`, and the socket that commands them.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use berth_model::{Code, Error, MachineCounters, Result, at};
use berth_protocol::{Frame, Request, VSOCK_PORT};
use berth_runtime::fd::Fd;
use berth_runtime::link::Link;
use berth_runtime::pidfd::Pidfd;
use berth_store::{SandboxFolder, SavedMachine, files};
use berth_vmm::control::{self, Command, Ending, Reply};
use berth_vmm::{Config, Role, Snapshot, SnapshotError, SnapshotFiles};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use nix::sys::wait::WaitStatus;
use nix::unistd::Pid;
use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinSet;
use tracing::debug;

use super::console::Console;
use super::interface::{Death, Machine};
use super::parts::{PartExit, Parts};
use crate::signals;

/// After this, a machine is killed with its disks open, and waited for.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(100);

/// Gives an error of the vmm its code.
pub fn machine_error(error: berth_vmm::Error) -> Error {
    let code = match &error {
        berth_vmm::Error::Kernel(_) => Code::NoKernel,
        berth_vmm::Error::Snapshot(SnapshotError::Version(_)) => Code::NewerFormat,
        berth_vmm::Error::Snapshot(SnapshotError::Corrupt | SnapshotError::Truncated) => Code::Damaged,
        berth_vmm::Error::Snapshot(SnapshotError::UnlikeCpu(_)) => Code::UnlikeCpu,
        _ => Code::MachineFailed,
    };
    Error::part(code, error)
}

/// Reads and checks the machine in a snapshot's or a template's folder.
pub fn open_snapshot(saved: &SavedMachine) -> Result<Snapshot> {
    let state = File::open(saved.state()).map_err(at(saved.state()))?;
    let memory = File::open(saved.memory()).map_err(at(saved.memory()))?;
    Snapshot::open(SnapshotFiles { state, memory }).map_err(|error| machine_error(error.into()))
}

/// A machine that runs, before there is a runtime to serve it.
#[derive(Debug)]
pub struct Launched {
    parts: Parts,
    control: OwnedFd,
    agent: OwnedFd,
    console: OwnedFd,
    has_volumes: bool,
}

impl Launched {
    /// # Safety
    ///
    /// It forks, so the process must have one thread.
    pub unsafe fn new(config: Config, folder: &SandboxFolder) -> Result<Self> {
        let socket_path = folder.machine_socket()?;
        let has_volumes = !config.volumes.is_empty();
        // SAFETY: our caller promises one thread.
        let machine = unsafe { berth_vmm::launch(config, socket_path.as_ref()) }.map_err(machine_error)?;
        debug!(parts = ?machine.parts, "launched the machine");
        Ok(Self {
            parts: Parts(machine.parts),
            control: machine.control,
            agent: machine.agent,
            console: machine.console,
            has_volumes,
        })
    }

    /// Blocks until the agent speaks, or the keeper has a signal to obey. It fails if the machine ends or the time
    /// passes first.
    pub fn wait_for_agent(&self, timeout: Duration) -> Result {
        let signals = SignalFd::with_flags(&signals::handled(), SfdFlags::SFD_CLOEXEC)?;
        let sources = [self.agent.as_fd(), signals.as_fd(), self.control.as_fd()];
        let mut sources = sources.map(|source| PollFd::new(source, PollFlags::POLLIN));
        poll(&mut sources, PollTimeout::try_from(timeout).map_err(io::Error::other)?)?;
        if sources[..2].iter().any(|source| source.revents() == Some(PollFlags::POLLIN)) {
            Ok(())
        } else {
            Err(Error::new(Code::BootFailed, "its agent did not speak"))
        }
    }

    /// Also returns the link that the agent will open.
    pub fn into_machine(self, folder: &SandboxFolder) -> Result<(Vmm, Link)> {
        let pidfds = self.parts.0.iter().map(|part| Ok((part.pid, Pidfd::open(part.pid.as_raw())?)));
        let vmm = Vmm {
            pidfds: Mutex::new(pidfds.collect::<io::Result<_>>()?),
            parts: Mutex::new(self.parts),
            control: Fd::new(self.control)?,
            awaiting: Mutex::default(),
            disk_full: Notify::new(),
            console: Console::new(Fd::new(self.console)?, folder)?,
            has_volumes: self.has_volumes,
        };
        Ok((vmm, Link::new(Fd::new(self.agent)?)))
    }
}

#[derive(Debug)]
pub struct Vmm {
    parts: Mutex<Parts>,
    /// Until `death` takes them to watch.
    pidfds: Mutex<Vec<(Pid, Pidfd)>>,
    control: Fd,
    /// Replies come in the order of their commands.
    awaiting: Mutex<VecDeque<oneshot::Sender<Reply>>>,
    disk_full: Notify,
    console: Console,
    has_volumes: bool,
}

/// The first sign of a machine's end.
#[derive(Debug)]
enum Sign {
    Reported(Ending),
    Exited(Pid),
}

impl Vmm {
    async fn send(&self, command: Command, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.control.when(Interest::WRITABLE, |socket| control::send(socket, &command, files)).await
    }

    async fn command(&self, command: Command, files: &[BorrowedFd<'_>]) -> Result<Reply> {
        self.send(command, files).await?;
        let (waiter, reply) = oneshot::channel();
        self.awaiting.lock().push_back(waiter);
        match reply.await {
            Ok(Reply::Failed { message, no_space: true }) => Err(Error::new(Code::NoSpace, message)),
            Ok(Reply::Failed { message, .. }) => Err(Error::new(Code::MachineFailed, message)),
            Ok(reply) => Ok(reply),
            Err(_) => Err(Error::new(Code::MachineFailed, "the vmm has ended")),
        }
    }

    /// Hands out replies until the vmm says why it ends. `None` if it hangs up without that.
    async fn dispatch_replies(&self) -> Option<Ending> {
        loop {
            let reply = match self.control.when(Interest::READABLE, |socket| control::receive(socket)).await {
                Ok((Reply::Ended(ending), _)) => return Some(ending),
                Ok((Reply::DiskFull, _)) => {
                    self.disk_full.notify_one();
                    continue;
                }
                Ok((reply, _)) => reply,
                Err(error) => {
                    debug!(%error, "the vmm's socket has ended");
                    return None;
                }
            };
            let waiter = self.awaiting.lock().pop_front();
            if waiter.is_none_or(|waiter| waiter.send(reply).is_err()) {
                debug!("nobody was waiting for the vmm's reply any more");
            }
        }
    }

    async fn first_exit(&self) -> Option<Pid> {
        let mut watchers = JoinSet::new();
        for (pid, pidfd) in std::mem::take(&mut *self.pidfds.lock()) {
            // A part that cannot be watched counts as ended, because its death would go unnoticed.
            watchers.spawn(async move { (pid, pidfd.ended().await) });
        }
        let (pid, watched) = watchers.join_next().await?.ok()?;
        debug!(%pid, ?watched, "a part of the machine has ended");
        Some(pid)
    }

    /// Tells whether they are closed. It is for when nobody awaits [`Machine::death`] any more.
    async fn close_disks(&self) -> bool {
        if self.parts.lock().pid(Role::Emulator).is_some() {
            return false;
        }
        tokio::select! {
            reply = tokio::time::timeout(CLOSE_TIMEOUT, self.command(Command::CloseDisks, &[])) => matches!(reply, Ok(Ok(_))),
            _ = self.dispatch_replies() => false,
        }
    }

    fn destroy_parts(&self) -> Vec<PartExit> {
        let exits = self.parts.lock().destroy();
        self.awaiting.lock().clear();
        self.console.record_rest();
        exits
    }
}

/// A part that ends because another has is not the cause.
fn cause_of_death(sign: Sign, exits: &[PartExit]) -> Death {
    let emulator = exits.iter().find(|exit| exit.role == Role::Emulator);
    let culprit = match sign {
        Sign::Reported(Ending::Halted) => return Death::GuestHalted,
        Sign::Reported(Ending::Reset) => return Death::GuestReset,
        Sign::Reported(Ending::Failed(why)) => return Death::Host(why),
        Sign::Reported(Ending::EmulatorEnded) => emulator,
        Sign::Exited(pid) => match exits.iter().find(|exit| exit.pid == pid) {
            // A file server gives up with this status when its machine hangs up.
            first @ Some(PartExit { status: WaitStatus::Exited(_, 1), .. }) => emulator.or(first),
            first => first,
        },
    };
    match culprit {
        Some(PartExit { role: Role::Emulator, status: WaitStatus::Exited(_, 0), .. }) => Death::GuestReset,
        Some(exit) => Death::Host(exit.to_string()),
        None => Death::Host("the machine has ended".into()),
    }
}

impl Machine for Vmm {
    async fn open(&self, request: &Request) -> io::Result<Link> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let (near, far) = socketpair(AddressFamily::Unix, SockType::Stream, None, flags)?;
        let mut link = Link::new(Fd::from_nonblocking(near)?);
        // The request is there when the vmm first looks, so it follows the handshake without another wake-up.
        link.writer.send_now(Frame::open(request));
        self.send(Command::Connect(VSOCK_PORT), &[far.as_fd()]).await?;
        drop(far);
        // Some of the request has left by now, so a failure is for the link's reader to meet.
        if let Err(error) = link.writer.flush().await {
            debug!(%error, "a request did not wholly reach the guest");
        }
        Ok(link)
    }

    async fn set_paused(&self, paused: bool) -> Result {
        let emulator = self.parts.lock().pid(Role::Emulator);
        match emulator {
            Some(qemu) => Ok(kill(qemu, if paused { Signal::SIGSTOP } else { Signal::SIGCONT })?),
            None => self.command(if paused { Command::Pause } else { Command::Resume }, &[]).await.map(drop),
        }
    }

    async fn wake(&self) -> Result {
        self.parts.lock().wake()?;
        self.set_paused(false).await
    }

    async fn disk_full(&self) {
        self.disk_full.notified().await;
    }

    async fn retry_disk(&self) -> Result {
        self.command(Command::RetryDisk, &[]).await.map(drop)
    }

    async fn end_if_halted(&self) -> Result {
        self.command(Command::EndIfHalted, &[]).await.map(drop)
    }

    async fn show_volumes(&self) -> Result {
        self.command(Command::ShowVolumes, &[]).await.map(drop)
    }

    async fn save(&self, to: &SavedMachine) -> Result {
        let state = files::private().open(to.state()).map_err(at(to.state()))?;
        let memory = files::private().open(to.memory()).map_err(at(to.memory()))?;
        self.command(Command::Snapshot, &[state.as_fd(), memory.as_fd()]).await.map(drop)
    }

    async fn save_working_set(&self, to: &Path) -> Result {
        let file = files::private().open(to).map_err(at(to))?;
        self.command(Command::SaveWorkingSet, &[file.as_fd()]).await.map(drop)
    }

    async fn counters(&self) -> Result<MachineCounters> {
        let Reply::Counters(counters) = self.command(Command::Counters, &[]).await? else {
            return Err(Error::new(Code::ProtocolError, "the vmm answered out of turn"));
        };
        Ok(MachineCounters {
            exits: counters.exits,
            vsock_interrupts: counters.vsock_interrupts,
            vsock_packets_in: counters.vsock_packets_in,
            vsock_packets_out: counters.vsock_packets_out,
            vsock_syscalls: counters.vsock_syscalls,
            vsock_connections: counters.vsock_connections,
        })
    }

    async fn death(&self) -> Death {
        let sign = tokio::select! {
            biased;
            Some(ending) = self.dispatch_replies() => Sign::Reported(ending),
            never = self.console.record_all() => match never {},
            Some(pid) = self.first_exit() => Sign::Exited(pid),
        };
        let exits = self.destroy_parts();
        debug!(?sign, ?exits, "the machine has ended");
        match (cause_of_death(sign, &exits), self.console.guest_failure()) {
            (Death::GuestReset, Some(line)) => Death::GuestFailed(line),
            (death, _) => death,
        }
    }

    fn destroy(&self) {
        self.destroy_parts();
    }

    async fn abandon(&self) {
        if !self.has_volumes || self.close_disks().await {
            self.parts.lock().abandon_engine();
        }
        self.destroy_parts();
    }

    fn vmm_pid(&self) -> Option<i32> {
        self.parts.lock().pid(Role::Vmm).map(Pid::as_raw)
    }

    fn console_tail(&self) -> Vec<String> {
        self.console.tail()
    }
}
