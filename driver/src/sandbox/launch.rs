//! Starts a keeper. The socket that it is born with is its first client's connection.

use std::fs::File;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use berth_runtime::fd::Fd;
use berth_runtime::link::Link;
use nix::unistd::Pid;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::call::{self, Call, Envelope};
use super::folder::Folder;
use super::spec::Spec;
use crate::error::{Result, invalid};
use crate::{Engine, Name, Process, ProcessId, Sandbox, Settings, kernel};

/// The argument by which the `berth` program becomes a keeper.
pub const KEEPER_COMMAND: &str = "__keeper";

/// What a keeper is told besides its sandbox's files. It holds no secret, so it travels as an argument.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Boot {
    pub home: PathBuf,
    pub name: Name,
    pub generation: u64,
    pub engine: Engine,
    pub kernel: PathBuf,
    pub resolvers: Vec<SocketAddr>,
    /// The folder of a snapshot to resume.
    pub snapshot: Option<PathBuf>,
    /// A new sandbox that fails to boot is removed.
    pub new: bool,
}

/// Checks all that can be checked before a keeper starts.
pub fn plan(settings: &Settings, spec: &Spec, generation: u64) -> Result<Boot> {
    let (engine, _) = spec.options.engine.resolve()?;
    if spec.options.volumes.len() > engine.max_shares() {
        return invalid(format!(
            "the {engine} engine shares at most {} folders; share one that holds several",
            engine.max_shares()
        ));
    }
    let kernel = kernel::find(settings, spec.options.kernel.as_deref())?;
    let (home, name, resolvers) = (settings.home.clone(), spec.name.clone(), settings.resolvers.clone());
    Ok(Boot { home, name, generation, engine, kernel, resolvers, snapshot: None, new: false })
}

/// The keeper that `keeper::stand_by` has forked, until a start takes it.
pub static STANDBY: Mutex<Option<Standby>> = Mutex::new(None);

pub struct Standby {
    pub socket: UnixStream,
    /// The keeper's parent, which exits at once.
    pub child: Pid,
}

impl Standby {
    fn wake(mut self, boot: &str, lock: &File, launcher: &UnixStream) -> io::Result<()> {
        let _ = nix::sys::wait::waitpid(self.child, None);
        berth_vmm::control::send(&self.socket, &(boot.len() as u64), &[lock.as_fd(), launcher.as_fd()])?;
        self.socket.write_all(boot.as_bytes())
    }
}

fn spawn_keeper(program: &Path, boot: &str, lock: File, launcher: UnixStream) -> io::Result<()> {
    if STANDBY.lock().take().is_some_and(|standby| standby.wake(boot, &lock, &launcher).is_ok()) {
        return Ok(());
    }
    let mut keeper = Command::new(program);
    keeper.args([KEEPER_COMMAND, boot]).env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    // It leaves a child behind and exits at once, so that the keeper is no child of ours.
    keeper.stdin(lock).stdout(OwnedFd::from(launcher)).stderr(Stdio::null()).status().map(drop)
}

pub struct Launched {
    sandbox: Sandbox,
    link: Link,
    has_main: bool,
}

/// `lock` is the folder's, and passes to the keeper.
pub async fn start(
    settings: &Settings,
    folder: Folder,
    lock: File,
    spec: &Spec,
    boot: Boot,
    call: Call,
) -> Result<Launched> {
    folder.disk_released().await?;
    let (near, far) = UnixStream::pair()?;
    let (mut link, has_main) = (Link::new(Fd::new(near)?), matches!(call, Call::Main { .. }));
    link.writer.part(Envelope { sandbox: spec.id.clone(), generation: boot.generation, call }.frame()?);
    let orders = serde_json::to_string(&boot).map_err(io::Error::from)?;
    if let Err(error) = spawn_keeper(&settings.program, &orders, lock, far) {
        boot.new.then(|| folder.erase());
        return invalid(format!(
            "cannot run {}: {error}; install berth, or name it in BERTH_PROGRAM",
            settings.program.display()
        ));
    }
    let tether = spec.options.tethered.then(|| link.reader.socket().clone());
    Ok(Launched { sandbox: Sandbox::new(folder, spec.id.clone(), boot.generation, tether), link, has_main })
}

impl Launched {
    pub async fn attached(self) -> Result<(Sandbox, Process)> {
        match Process::open(self.sandbox.name().clone(), ProcessId::main(), self.link).await {
            Ok(process) => Ok((self.sandbox, process)),
            Err(error) => self.sandbox.ended().await.and(Err(error)),
        }
    }

    pub async fn ready(mut self) -> Result<Sandbox> {
        if self.has_main {
            return self.attached().await.map(|(sandbox, _)| sandbox);
        }
        match call::answer(&mut self.link, self.sandbox.name()).await {
            Ok(()) => Ok(self.sandbox),
            Err(error) => self.sandbox.ended().await.and(Err(error)),
        }
    }
}
