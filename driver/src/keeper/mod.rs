//! The keeper: one process for one generation of one sandbox. It alone changes the sandbox's state.
//!
//! It has one thread. [`lifecycle`] boots the machine and ends it; every other module serves one kind of request.

mod boot;
mod calls;
mod channels;
mod egress;
mod exec;
mod guest;
mod lifecycle;
mod machine;
mod processes;
mod snapshot;
mod standby;
mod streams;
mod template;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::process::ExitCode;
use std::sync::OnceLock;
use std::time::Duration;

use berth_protocol::frame::Frame;
use berth_protocol::message::Message;
use berth_runtime::supervisor::Supervisor;
use bytes::Bytes;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{ForkResult, dup, dup2_stdin, dup2_stdout, fork, setsid};
use parking_lot::Mutex;
use tokio::sync::{broadcast, watch};

pub use self::standby::stand_by;
use crate::sandbox::folder::Folder;
use crate::sandbox::info::Status;
use crate::sandbox::launch::Boot;
pub use crate::sandbox::launch::KEEPER_COMMAND;
use crate::sandbox::spec::Spec;
use crate::stored::{self, Log};
use crate::{Close, CloseReason, Event, Happening, Refusal, Result, Side, State, text};

/// Each of the event log's two files.
const EVENT_LOG_LIMIT: u64 = 4 << 20;
/// Events that a follower may be behind.
const FOLLOWER_LAG: usize = 4096;

/// Why a generation ends.
#[derive(Debug, Clone)]
enum Ending {
    /// The guest is shut down first.
    Stop { grace: Duration, why: String },
    /// The machine is ended at once.
    Now(Close),
}

impl Ending {
    fn crash(why: impl std::fmt::Display) -> Self {
        Self::Now(Close::new(CloseReason::SandboxCrashed, Side::Host).because(why))
    }

    fn kill(why: impl std::fmt::Display) -> Self {
        Self::Now(Close::new(CloseReason::SandboxStopped, Side::Host).because(why))
    }
}

/// What exists once the guest is ready.
struct Booted {
    machine: machine::Machine,
    guest: guest::Guest,
    took: Duration,
    from_template: bool,
}

struct Keeper {
    folder: Folder,
    spec: Spec,
    boot: Boot,
    status: watch::Sender<Status>,
    /// The wish to end, and then the reason that every channel still open is closed with.
    ending: watch::Sender<Option<Ending>>,
    ended: watch::Sender<Option<Close>>,
    booted: OnceLock<Booted>,
    /// Held while the machine is paused, resumed or saved.
    transition: tokio::sync::Mutex<()>,
    events: Mutex<Log>,
    followers: OnceLock<broadcast::Sender<Bytes>>,
    channels: channels::Channels,
    processes: processes::Processes,
    egress: egress::Egress,
    supervisor: Supervisor,
}

impl Keeper {
    fn state(&self) -> State {
        self.status.borrow().state
    }

    fn set_state(&self, state: State, reason: Option<String>) {
        self.status.send_modify(|status| (status.state, status.reason) = (state, reason.clone()));
        // A full disk must not end a sandbox. Clients ask the keeper first.
        let _ = self.folder.write_status(&self.status.borrow());
        self.log(Happening::Sandbox { generation: self.boot.generation, state, reason });
    }

    fn log(&self, what: Happening) {
        let Ok(line) = stored::encode(&Event { time: text::now(), what }) else { return };
        let _ = self.events.lock().append(&line);
        self.followers.get().map(|followers| followers.send(line.into()));
    }

    fn follow_events(&self) -> broadcast::Receiver<Bytes> {
        self.followers.get_or_init(|| broadcast::Sender::new(FOLLOWER_LAG)).subscribe()
    }

    /// The first wish stands, but a stop can still be cut short.
    fn end(&self, ending: Ending) {
        self.ending.send_modify(|wish| {
            if matches!((&*wish, &ending), (None, _) | (Some(Ending::Stop { .. }), Ending::Now(_))) {
                *wish = Some(ending);
            }
        });
    }

    async fn ended(&self) -> Close {
        until(&self.ended, Clone::clone).await
    }

    /// Waits out the boot.
    async fn booted(&self) -> Result<&Booted, Refusal> {
        let status = until(&self.status, |status| (status.state != State::Starting).then(|| status.clone())).await;
        self.booted.get().filter(|_| !status.state.has_ended()).ok_or_else(|| {
            Refusal::Other(status.reason.unwrap_or_else(|| format!("sandbox {} is {}", self.spec.name, status.state)))
        })
    }

    /// As [`Keeper::booted`], for a request that starts something in the guest.
    async fn working(&self) -> Result<&Booted, Refusal> {
        let (booted, name) = (self.booted().await?, &self.spec.name);
        match self.state() {
            State::Paused => Err(Refusal::Other(format!("sandbox {name} is paused; run `berth resume {name}`"))),
            State::Stopping => Err(Refusal::Other(format!("sandbox {name} is stopping; run `berth start {name}`"))),
            _ => Ok(booted),
        }
    }

    /// A guest's connection also ends when its machine does, and then that is the true reason.
    async fn explain(&self, close: Close) -> Close {
        let vanished =
            close.by == Side::Guest && matches!(close.reason, CloseReason::Disconnected | CloseReason::ProtocolError);
        let Some(booted) = self.booted.get().filter(|_| vanished) else { return close };
        tokio::select! {
            biased;
            ended = self.ended() => ended,
            Ok(_) = booted.machine.counters() => close,
        }
    }
}

async fn until<T, R>(value: &watch::Sender<T>, mut ready: impl FnMut(&T) -> Option<R>) -> R {
    let mut changes = value.subscribe();
    loop {
        if let Some(result) = ready(&changes.borrow_and_update()) {
            return result;
        }
        let _ = changes.changed().await;
    }
}

/// The signals that the keeper reads from a descriptor.
fn signals() -> SigSet {
    [Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGUSR1, Signal::SIGUSR2].into_iter().collect()
}

/// Runs a keeper. Standard input is the lock on the sandbox's folder, and standard output the launcher's connection.
///
/// # Safety
///
/// It forks, so the process must have one thread and must own no descriptor above 2.
pub unsafe fn main(argument: &str) -> ExitCode {
    // SAFETY: the caller promises both.
    unsafe { detach() }.map_or(ExitCode::FAILURE, |(lock, launcher)| keep(argument, lock, launcher))
}

fn keep(boot: &str, lock: File, launcher: OwnedFd) -> ExitCode {
    let run = || {
        let boot = serde_json::from_str(boot).map_err(std::io::Error::from)?;
        // Looking for events often keeps a short exec from waiting behind a bulk stream.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().event_interval(7).build()?;
        let result = runtime.block_on(lifecycle::run(boot, lock, launcher.try_clone()?));
        runtime.shutdown_background();
        result
    };
    let Err(error) = run() else { return ExitCode::SUCCESS };
    if let Ok((header, payload)) = Frame::from(Message::Refused(Refusal::other(error))).encode() {
        let _ = nix::unistd::write(launcher, &[&header[..], &payload].concat());
    }
    ExitCode::FAILURE
}

/// Leaves behind the launcher's session, descriptors, signal settings, limits and umask. Returns what standard
/// input and output were.
///
/// # Safety
///
/// As for [`main`].
unsafe fn detach() -> Result<(File, OwnedFd)> {
    // SAFETY: there is one thread, nothing owns the descriptors that are closed, and no handler is installed.
    unsafe {
        if let ForkResult::Parent { .. } = fork()? {
            libc::_exit(0);
        }
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        signals().iter().try_for_each(|ignored| signal(ignored, SigHandler::SigDfl).map(drop))?;
    }
    setsid()?;
    signals().thread_set_mask()?;
    umask(Mode::from_bits_truncate(0o077));
    std::env::set_current_dir("/")?;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let _ = nix::sys::prctl::set_name(c"berth-keeper");
    // `dup` would leave them open in QEMU.
    let (input, output) = (dup(std::io::stdin())?.try_clone()?, dup(std::io::stdout())?.try_clone()?);
    let null = File::open("/dev/null")?;
    dup2_stdin(&null).and_then(|()| dup2_stdout(&null))?;
    Ok((input.into(), output))
}
