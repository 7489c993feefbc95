//! What a keeper does before it has a runtime, and what it leaves behind.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::process::ExitCode;
use std::time::Instant;

use berth_model::call::{Boot, BootKind};
use berth_model::{Error, Name, Options, Protocol, Refusal, Result, Spec, State, Status, at};
use berth_protocol::{Frame, Message};
use berth_store::files::{self, Wait};
use berth_store::{Home, LedgerFile, SandboxFolder, Templates};
use nix::sys::resource::{Resource, getrlimit};
use tracing::{error, info, warn};

use super::tasks::{Clients, Tasks};
use crate::boot::Launcher;
use crate::journal::Journal;
use crate::log::Log;
use crate::rules::{ChannelLimits, Config, Generation, Outcome, Recorded};
use crate::shared::Shared;
use crate::{pod, ports};

/// Looking for events this often keeps a short exec from waiting behind a bulk stream.
const TASKS_PER_POLL: u32 = 7;

/// A sandbox that this process has taken over.
struct Sandbox {
    /// It is this process's working folder, and so follows a rename.
    folder: SandboxFolder,
    spec: Spec,
    shared: Shared,
    log: &'static Log,
    /// What its disks were like while it was suspended, if it is being woken.
    stamps: Option<Vec<String>>,
    /// The lock that marks this process as the keeper.
    _alive: File,
}

/// Runs a keeper. `boot` is a [`Boot`] as JSON, `folder_lock` is held, and `launcher` leads to the first client.
///
/// # Safety
///
/// It forks, so the process must have one thread.
pub unsafe fn keep(boot: &str, folder_lock: File, launcher: OwnedFd) -> ExitCode {
    let boot: Boot = match serde_json::from_str(boot) {
        Ok(boot) => boot,
        Err(error) => return refuse(launcher, &Protocol::default(), io::Error::from(error).into()),
    };
    // SAFETY: our caller promises one thread.
    match unsafe { keep_sandbox(&boot, folder_lock, &launcher) } {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => refuse(launcher, &boot.protocol, error),
    }
}

/// Tells the launcher of a failure that no task was there to tell.
fn refuse(launcher: OwnedFd, protocol: &Protocol, error: Error) -> ExitCode {
    let message = Message::Refused(Refusal::from(error)).for_version(protocol.agree().version);
    let sent = Frame::from(message)
        .encode()
        .map_err(io::Error::other)
        .and_then(|(header, payload)| File::from(launcher).write_all(&[&header[..], &payload].concat()));
    if let Err(error) = sent {
        warn!(%error, "cannot tell the launcher why the sandbox did not start");
    }
    ExitCode::FAILURE
}

/// # Safety
///
/// As for [`keep`].
unsafe fn keep_sandbox(boot: &Boot, folder_lock: File, launcher: &OwnedFd) -> Result {
    let began = Instant::now();
    let folder = place(boot, &boot.name);
    let (sandbox, listener) = match Sandbox::take_over(&folder, boot) {
        Ok(taken) => taken,
        Err(error) => {
            error!(%error, "cannot take the sandbox over");
            if boot.new {
                erase(&folder);
            }
            return Err(error);
        }
    };
    // The launcher may not have closed its copy yet.
    folder_lock.unlock()?;
    drop(folder_lock);
    // SAFETY: our caller promises one thread.
    unsafe { sandbox.run(boot, listener, launcher, began) }.inspect_err(|error| {
        sandbox.shared.end(Outcome::crashed(error.code(), error));
        sandbox.conclude(boot);
    })
}

/// The sandbox's folder by its whole path, while it has this name.
fn place(boot: &Boot, name: &Name) -> SandboxFolder {
    let folder = Home::new(boot.home.clone()).sandbox(name);
    if boot.kind == BootKind::Helper { folder.helper() } else { folder }
}

fn stamp_disks(boot: &Boot, folder: &SandboxFolder, spec: &Spec) -> Result<Vec<String>> {
    let volumes = Home::new(boot.home.clone()).volumes();
    let disks = spec.options.named_volumes.iter().map(|mount| Ok(volumes.open(&mount.name)?.disk()));
    disks.chain([Ok(folder.disk())]).map(|disk: Result<_>| Templates::stamp(&disk?)).collect()
}

fn recorded(options: &Options) -> Recorded {
    match options {
        Options { keep_output: Some(0), .. } => Recorded::None,
        // Its client gets the output, and after that there is no sandbox to read it from.
        Options { auto_remove: true, .. } => Recorded::Unwatched,
        _ => Recorded::UnwatchedAndMain,
    }
}

fn erase(folder: &SandboxFolder) {
    if let Err(error) = folder.erase() {
        warn!(%error, "cannot remove the sandbox; `berth rm` or `berth prune` will");
    }
}

impl Sandbox {
    fn take_over(place: &SandboxFolder, boot: &Boot) -> Result<(Self, UnixListener)> {
        // That is stored once the machine runs, and so any suspension is spent.
        let spec = Spec { guards_suspension: false, ..place.spec()? };
        let folder = place.enter()?;
        let alive = folder.become_keeper()?;
        let log = Log::start(&folder, spec.options.log_level.unwrap_or(boot.log_level))?;
        info!(pid = std::process::id(), version = env!("CARGO_PKG_VERSION"), engine = %boot.engine, "a keeper has started");
        folder.remove_keeper_socket()?;
        let listener = UnixListener::bind(folder.keeper_socket()?).map_err(at(folder.path()))?;
        let config = Config {
            name: spec.name.clone(),
            generation: boot.generation,
            has_main: spec.options.main.is_some(),
            writes_elsewhere: spec.options.writes_elsewhere(),
            obstacle_to_snapshots: spec.options.obstacle_to_snapshots(boot.engine),
            obstacle_to_suspending: spec.options.obstacle_to_suspending(boot.engine),
            auto_remove: spec.options.auto_remove,
            waits_for_room: boot.kind != BootKind::Helper,
            recorded: recorded(&spec.options),
            limits: ChannelLimits::for_descriptors(getrlimit(Resource::RLIMIT_NOFILE)?.0),
        };
        let rules = Generation::new(config, LedgerFile::load(&folder.ledger())?);
        let status = Status {
            state: State::Starting,
            generation: boot.generation,
            engine: Some(boot.engine),
            keeper_pid: Some(std::process::id() as i32),
            protocol: Protocol::current(),
            ..Status::default()
        };
        let mut journal = Journal::open(folder.clone(), status, spec.options.kept_output())?;
        if let Some(snapshot) = &boot.snapshot {
            journal.output.restore(snapshot)?;
        }
        if let Err(error) = journal.output.load() {
            warn!(%error, "cannot read what earlier generations have kept of their output");
        }
        let shared = Shared::new(rules, journal);
        let stamps = (boot.kind == BootKind::Wake).then(|| stamp_disks(boot, &folder, &spec)).transpose()?;
        Ok((Self { folder, spec, shared, log, stamps, _alive: alive }, listener))
    }

    /// It fails only before the tasks have begun. After that, they tell each client how the generation ended.
    ///
    /// # Safety
    ///
    /// As for [`keep`].
    unsafe fn run(&self, boot: &Boot, listener: UnixListener, launcher: &OwnedFd, began: Instant) -> Result {
        if let Some(pod) = &self.spec.options.pod {
            pod::enter(pod)?;
        }
        let ports = ports::Published::default().bind_missing(&self.spec.options.ports)?;
        let home = Home::new(boot.home.clone());
        let place = place(boot, &boot.name);
        let machines =
            Launcher { folder: &self.folder, place: &place, home: &home, spec: &self.spec, boot, log: self.log.pipe() };
        // SAFETY: our caller promises one thread, and there is no runtime yet to have started another.
        let (launched, origin) = unsafe { machines.launch() }?;
        if !self.spec.options.auto_remove
            && let Err(error) = self.folder.mend_spec(&self.spec)
        {
            warn!(%error, "cannot keep a copy of the sandbox's spec");
        }

        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().event_interval(TASKS_PER_POLL).build()?;
        let result = runtime.block_on(async {
            let (machine, agent_link) = launched.into_machine(&self.folder)?;
            let clients = Clients::new(listener, launcher.try_clone()?)?;
            let tasks = Tasks::new(self.shared.clone(), machine, self.folder.clone(), self.spec.clone(), boot, &origin);
            tasks.supervise("log", self.log.collect());
            tasks.supervise("signals", crate::signals::obey(self.shared.clone()));
            tasks.publish(ports).await;
            let connections = tasks.accept(clients);
            tasks.run(agent_link, origin, began).await;
            self.conclude(boot);
            connections.drain().await;
            Ok(())
        });
        runtime.shutdown_background();
        result
    }

    /// The machine is gone. Stores the outcome, and removes a sandbox that is not to be kept.
    fn conclude(&self, boot: &Boot) {
        if let Err(error) = self.folder.remove_keeper_socket() {
            warn!(%error, "cannot remove the keeper's socket");
        }
        self.log.collect_rest();
        let never_booted = self.shared.read(Generation::state) == State::Starting;
        if let Err(error) = self.settle_woken_memory(boot, never_booted) {
            warn!(%error, "left the memory that the sandbox was woken with, which `berth prune` removes");
        }
        if self.folder.is_suspended() {
            self.shared.update(Generation::set_suspended);
        }
        self.shared.finish();
        let replaced = self.shared.read(|rules| rules.outcome() == Some(&Outcome::Replaced));
        if !replaced
            && (self.shared.read(Generation::is_to_be_removed) || (boot.new && never_booted))
            && let Err(error) = self.remove(boot)
        {
            warn!(%error, "cannot remove the sandbox; `berth rm` or `berth prune` will");
        }
    }

    /// A wake that has failed before its guest wrote anything leaves the sandbox suspended.
    fn settle_woken_memory(&self, boot: &Boot, never_booted: bool) -> Result {
        let woken = self.folder.woken();
        match &self.stamps {
            Some(stamps)
                if never_booted && woken.path().exists() && *stamps == stamp_disks(boot, &self.folder, &self.spec)? =>
            {
                self.folder.unspend_suspension()
            }
            Some(_) => files::remove_tree(woken.path()),
            None => Ok(()),
        }
    }

    fn remove(&self, boot: &Boot) -> Result {
        // A rename moves the folder before it tells the keeper.
        let here = std::env::current_dir()?;
        let moved_to =
            here.file_name().filter(|_| boot.kind != BootKind::Helper).and_then(|name| name.to_str()?.parse().ok());
        let name = moved_to.unwrap_or(boot.name.clone());
        let expired = self.shared.read(|rules| rules.expired().map(str::to_owned));
        let folder = place(boot, &name);
        let lock = match folder.lock(Wait::No) {
            // Whoever holds the lock is waiting for this process to end, in order to remove or restart the sandbox.
            Err(error) if files::is_busy(&error) => return Ok(()),
            lock => lock?,
        };
        if lock.metadata()?.ino() != self.folder.path().metadata()?.ino() {
            return Err(Error::NoSuchSandbox(name));
        }
        if let Some(why) = expired
            && let Err(error) = Home::new(boot.home.clone()).record_expiry(&name, &why)
        {
            warn!(%error, "cannot record why the sandbox is removed");
        }
        folder.erase()
    }
}
