//! The keeper's hold on a machine: its processes, its control socket and its console.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use berth_protocol::VSOCK_PORT;
use berth_protocol::frame::Frame;
use berth_protocol::message::Request;
use berth_runtime::fd::Fd;
use berth_runtime::link::Link;
use berth_runtime::relay::Chunks;
use berth_vmm::control::{self, Command, Counters, Reply};
use berth_vmm::{Launch, Part, Role};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::sync::{mpsc, oneshot};

use crate::error::{Result, at, invalid};
use crate::sandbox::folder::Folder;
use crate::stored::{self, Log};
use crate::text;

/// Each of the console log's two files.
const CONSOLE_LIMIT: u64 = 512 << 10;
const CONSOLE_TAIL: usize = 8 << 10;

pub struct Machine {
    /// Those not yet reaped.
    parts: Mutex<Vec<Part>>,
    control: Fd,
    /// Replies come in the order of their commands.
    awaiting: Mutex<VecDeque<oneshot::Sender<Reply>>>,
    console: Fd,
    log: Mutex<(Log, VecDeque<u8>)>,
}

impl Machine {
    /// Also returns the link that the agent will open.
    ///
    /// # Safety
    ///
    /// The process must have one thread.
    pub unsafe fn launch(launch: Launch, folder: &Folder) -> Result<(Self, Link)> {
        let (log, scratch) = (Log::open(folder.console(), CONSOLE_LIMIT)?, folder.open()?);
        // SAFETY: our caller promises one thread.
        let machine = unsafe { berth_vmm::launch(launch, &Folder::short_path(&scratch)) }?;
        let (parts, log) = (Mutex::new(machine.parts), Mutex::new((log, VecDeque::new())));
        let (control, console) = (Fd::new(machine.control)?, Fd::new(machine.console)?);
        Ok((Self { parts, control, awaiting: Mutex::default(), console, log }, Link::new(Fd::new(machine.agent)?)))
    }

    fn pid(&self, role: Role) -> Option<nix::unistd::Pid> {
        self.parts.lock().iter().find(|part| part.role == role).map(|part| part.pid)
    }

    pub fn vmm_pid(&self) -> Option<i32> {
        self.pid(Role::Vmm).map(Into::into)
    }

    async fn send(&self, command: Command, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.control.when(Interest::WRITABLE, |socket| control::send(socket, &command, files)).await
    }

    async fn command(&self, command: Command, files: &[BorrowedFd<'_>]) -> Result<Reply> {
        self.send(command, files).await?;
        let (waiter, mut reply) = oneshot::channel();
        self.awaiting.lock().push_back(waiter);
        // Whoever is waiting reads for all, so a command also works before anyone watches for the machine's death.
        let reply = tokio::select! {
            biased;
            reply = &mut reply => reply.ok(),
            why = self.hear() => Some(Reply::Failed(why.unwrap_or("the vmm has ended".into()))),
        };
        match reply {
            Some(Reply::Failed(why)) => invalid(why),
            reply => reply.map_or_else(|| invalid("the vmm has ended"), Ok),
        }
    }

    /// Hands out replies until the vmm ends, and returns its last word.
    async fn hear(&self) -> Option<String> {
        loop {
            match self.control.when(Interest::READABLE, |socket| control::receive(socket)).await.ok()?.0 {
                Reply::Ended(why) => return Some(why),
                reply => _ = self.awaiting.lock().pop_front().map(|waiter| waiter.send(reply)),
            }
        }
    }

    /// Opens a channel to the agent. An error means that the request never left.
    pub async fn open(&self, request: &Request) -> io::Result<Link> {
        let (near, far) =
            socketpair(AddressFamily::Unix, SockType::Stream, None, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK)?;
        let mut link = Link::new(Fd::from_nonblocking(near)?);
        // The request is there when the vmm first looks, so it follows the handshake without another wake-up.
        link.writer.part(Frame::open(request));
        self.send(Command::Connect(VSOCK_PORT), &[far.as_fd()]).await?;
        drop(far);
        let _ = link.writer.flush().await;
        Ok(link)
    }

    pub async fn set_paused(&self, paused: bool) -> Result {
        match self.pid(Role::Emulator) {
            Some(qemu) => Ok(kill(qemu, if paused { Signal::SIGSTOP } else { Signal::SIGCONT })?),
            None => self.command(if paused { Command::Pause } else { Command::Resume }, &[]).await.map(drop),
        }
    }

    pub async fn counters(&self) -> Result<Counters> {
        let Reply::Counters(counters) = self.command(Command::Counters, &[]).await? else {
            return invalid("the vmm answered out of turn");
        };
        Ok(counters)
    }

    /// Writes a paused machine's state and memory into `folder`.
    pub async fn save(&self, folder: &Path) -> Result {
        let create = |name| stored::private().open(folder.join(name)).map_err(at(folder));
        self.command(Command::Snapshot, &[create("state")?.as_fd(), create("memory")?.as_fd()]).await.map(drop)
    }

    /// Keeps the console's log until the machine dies, and returns why it did.
    pub async fn death(&self, child_ends: &mut mpsc::Receiver<()>) -> String {
        let console = async {
            let mut chunks = Chunks::default();
            while let Ok(text @ [_, ..]) = chunks.read(&self.console).await.as_deref() {
                self.record(text);
                // With no firmware there is nothing to switch off, so a guest that powers off just stands still.
                if self.tail().last().is_some_and(|line| line.contains("] reboot: ") && line.ends_with("halted")) {
                    return "the guest halted".into();
                }
            }
            std::future::pending().await
        };
        let exit = async {
            loop {
                if let Some(why) = self.reap() {
                    return why;
                }
                child_ends.recv().await;
            }
        };
        let mut why = tokio::select! {
            biased;
            Some(why) = self.hear() => why,
            why = console => why,
            why = exit => why,
        };
        // A part that ends because another has is not the cause.
        why = self.destroy().filter(|_| why.ends_with("QEMU has ended") || why.ends_with("status 1")).unwrap_or(why);
        let tail = self.tail();
        let telling = tail
            .iter()
            .rev()
            .find_map(|line| line.find("Kernel panic").or(line.find("berth-agent: ")).map(|at| &line[at..]));
        match telling {
            Some(line) => format!("the guest failed: {line}"),
            None if why.ends_with("it was reset") || why == "QEMU exited with status 0" => {
                "the guest reset itself".into()
            }
            None => why,
        }
    }

    fn reap(&self) -> Option<String> {
        let mut parts = self.parts.lock();
        let ended = |(index, part): (usize, &Part)| {
            Some((index, describe(part, waitpid(part.pid, Some(WaitPidFlag::WNOHANG)).ok()?)?))
        };
        let (index, why) = parts.iter().enumerate().find_map(ended)?;
        parts.remove(index);
        Some(why)
    }

    /// Kills and reaps every part, and keeps the console's last words. Returns how QEMU ended, if there was one.
    pub fn destroy(&self) -> Option<String> {
        let parts = std::mem::take(&mut *self.parts.lock());
        parts.iter().for_each(|part| _ = kill(part.pid, Signal::SIGKILL));
        let ends: Vec<_> =
            parts.iter().filter_map(|part| Some((part.role, describe(part, waitpid(part.pid, None).ok()?)?))).collect();
        let mut rest = Vec::with_capacity(64 << 10);
        let _ = self.console.read_now(&mut rest);
        self.record(&rest);
        ends.into_iter().find(|(role, _)| *role == Role::Emulator).map(|(_, why)| why)
    }

    fn record(&self, text: &[u8]) {
        let (log, tail) = &mut *self.log.lock();
        let _ = log.append(text);
        tail.extend(text);
        tail.drain(..tail.len().saturating_sub(CONSOLE_TAIL));
    }

    fn tail(&self) -> Vec<String> {
        let text = String::from_utf8_lossy(self.log.lock().1.make_contiguous()).into_owned();
        text.lines().map(str::trim).filter(|line| !line.is_empty()).map(text::plain).collect()
    }

    /// The console's last lines, to end a message with.
    pub fn console_quote(&self) -> String {
        match &self.tail()[..] {
            [] => " (its console is empty)".into(),
            lines => format!(" (its console ends: {})", lines[lines.len().saturating_sub(3)..].join(" | ")),
        }
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.destroy();
    }
}

fn describe(part: &Part, status: WaitStatus) -> Option<String> {
    let name = match part.role {
        Role::Vmm => "the vmm",
        Role::Emulator => "QEMU",
        Role::FileServer => "a file server",
    };
    match status {
        WaitStatus::Exited(_, code) => Some(format!("{name} exited with status {code}")),
        WaitStatus::Signaled(_, signal, _) => Some(format!("{name} was killed by {signal}")),
        _ => None,
    }
}
