//! Starts a keeper. The socket that it is born with is its first client's connection.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use berth_model::call::{Boot, BootKind, Call, Envelope, HELPER_COMMAND, KEEPER_COMMAND};
use berth_model::{Code, Error, OnDisconnect, ProcessId, Protocol, Result, Spec, View};
use berth_protocol::shares::MAX_SHARES;
use berth_runtime::fd::Fd;
use berth_runtime::link::Link;
use berth_store::{Home, SandboxFolder};
use tracing::{debug, warn};

use crate::host::{Host, resolve_engine};
use crate::process::Process;
use crate::sandbox::Sandbox;
use crate::settings::Settings;
use crate::{blocking, connection, kernel};

/// The launcher's call to a keeper that is to boot `spec`.
pub fn first_call(spec: &Spec, view: View, on_disconnect: OnDisconnect) -> Call {
    if spec.options.main.is_some() { Call::Main { view, on_disconnect } } else { Call::Ready }
}

pub struct Launcher<'a> {
    pub settings: &'a Settings,
    pub host: &'a dyn Host,
}

impl Launcher<'_> {
    /// Checks all that can be checked before a keeper starts.
    pub fn plan(&self, spec: &Spec, generation: u64) -> Result<Boot> {
        Home::new(self.settings.home.clone()).check()?;
        let (engine, _) = resolve_engine(self.host, spec.options.engine)?;
        spec.options.check_expiry(engine)?;
        if spec.options.volumes.len() > MAX_SHARES {
            let message = format!("a sandbox has at most {MAX_SHARES} shares; share a folder that holds several");
            return Err(Error::new(Code::LimitReached, message));
        }
        if spec.options.volumes.iter().any(|volume| !volume.read_only)
            && let Some(flaw) = self.host.abilities().flaw_of_shares()
        {
            warn!("{flaw}");
        }
        Ok(Boot {
            home: self.settings.home.clone(),
            name: spec.name.clone(),
            generation,
            engine,
            kernel: kernel::find(self.settings, self.host, spec.options.kernel.as_deref())?,
            resolvers: self.settings.resolvers.clone(),
            snapshot: None,
            kind: BootKind::Usual,
            new: false,
            log_level: self.settings.log,
            protocol: Protocol::current(),
        })
    }

    /// `lock` is the folder's, and passes to the keeper.
    pub async fn start(
        &self,
        folder: SandboxFolder,
        lock: File,
        spec: &Spec,
        boot: Boot,
        call: Call,
    ) -> Result<Launched> {
        blocking::acquire(&folder, SandboxFolder::disk_released).await?;
        let (near, far) = UnixStream::pair()?;
        let mut link = Link::new(Fd::new(near)?);
        let has_main = matches!(call, Call::Main { .. });
        link.writer.send_now(Envelope::new(spec.id.clone(), boot.generation, call).frame().map_err(io::Error::from)?);
        if let Err(error) = self.spawn_keeper(&boot, &lock, far) {
            let program = self.settings.program.display();
            let message = format!("cannot run {program}: {error}; install berth, or name it in BERTH_PROGRAM");
            return Err(abandon_if(boot.new, &folder, Error::new(Code::MissingProgram, message)));
        }
        let tether = spec.options.tethered.then(|| link.reader.socket().clone());
        Ok(Launched { sandbox: Sandbox::new(folder, spec.id.clone(), boot.generation, tether), link, has_main })
    }

    fn spawn_keeper(&self, boot: &Boot, lock: &File, launcher: UnixStream) -> io::Result<()> {
        let command = if boot.kind == BootKind::Helper { HELPER_COMMAND } else { KEEPER_COMMAND };
        let boot = serde_json::to_string(boot)?;
        match self.host.wake_standby(&boot, lock, &launcher) {
            Some(Ok(())) => return Ok(()),
            Some(Err(error)) => debug!(%error, "the keeper that stood by is gone"),
            None => {}
        }
        let mut keeper = Command::new(&self.settings.program);
        keeper.args([command, &boot]).env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        // It leaves a child behind and exits at once, so that the keeper is no child of ours.
        let status = keeper.stdin(lock.try_clone()?).stdout(OwnedFd::from(launcher)).stderr(Stdio::null()).status()?;
        if status.success() { Ok(()) } else { Err(io::Error::other(format!("it ended with {status}"))) }
    }
}

/// Removes a new sandbox that could not be made, and returns the reason why it could not.
pub fn abandon_if(is_new: bool, folder: &SandboxFolder, cause: Error) -> Error {
    if is_new && let Err(error) = folder.erase() {
        warn!(%error, "left an unfinished sandbox, which `berth prune` removes");
    }
    cause
}

pub struct Launched {
    sandbox: Sandbox,
    link: Link,
    has_main: bool,
}

impl Launched {
    /// After a failure it waits for the keeper's end, so that the sandbox's files are as they will stay.
    pub async fn attached(self) -> Result<(Sandbox, Process)> {
        match Process::open(self.sandbox.name().clone(), ProcessId::main(), View::Nothing, self.link).await {
            Ok(process) => Ok((self.sandbox, process)),
            Err(error) => self.sandbox.ended().await.and(Err(error)),
        }
    }

    pub async fn ready(mut self) -> Result<Sandbox> {
        if self.has_main {
            return self.attached().await.map(|(sandbox, _)| sandbox);
        }
        match connection::answer(&mut self.link, self.sandbox.name()).await {
            Ok(()) => Ok(self.sandbox),
            Err(error) => self.sandbox.ended().await.and(Err(error)),
        }
    }
}
