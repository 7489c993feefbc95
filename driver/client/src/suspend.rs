//! Suspends a sandbox, and wakes it.

use std::fs::File;

use berth_model::call::{Boot, BootKind, Call};
use berth_model::{Capability, Close, CloseReason, Code, Error, Name, OnExpire, Refusal, Result, Side, Spec, State};
use berth_store::SandboxFolder;

use crate::blocking::acquire;
use crate::client::{Client, Settled};
use crate::keeper::Keeper;
use crate::sandbox::Sandbox;

impl Sandbox {
    /// Saves its memory beside its disk, and ends the VM. [`Client::start`] goes on from there.
    pub async fn suspend(&self) -> Result {
        if self.stored_status()?.suspended {
            return Ok(());
        }
        self.ready().await?;
        self.require(Capability::Update)?;
        self.ask::<()>(Call::Suspend).await?;
        self.ended().await
    }
}

/// Whether a request cannot have reached a guest, given that its keeper has ended by suspending it.
fn found_it_gone(error: &Error) -> bool {
    let unheard = |close: &Close| close.reason == CloseReason::Disconnected && close.by == Side::Host;
    match error {
        Error::ChannelLost { close, .. } | Error::Disconnected { close, .. } => unheard(close),
        other => matches!(other.code(), Code::NotRunning | Code::Stale),
    }
}

impl Client {
    /// Does `work` with a sandbox. If that has `--on-expire suspend` and is suspended, it is woken for it.
    pub async fn awake<T>(&self, name: &Name, work: impl AsyncFn(&Sandbox) -> Result<T>) -> Result<(Sandbox, T)> {
        loop {
            let sandbox = self.open(name)?;
            match work(&sandbox).await {
                Ok(done) => return Ok((sandbox, done)),
                Err(error) => self.wake_after(&sandbox, error).await?,
            }
        }
    }

    /// Wakes the sandbox as [`Client::awake`] does, if that is what `error` calls for. Otherwise it fails with that.
    pub async fn wake_after(&self, sandbox: &Sandbox, error: Error) -> Result {
        let wakes = || sandbox.folder.spec().is_ok_and(|spec| spec.options.expiry.action == OnExpire::Suspend);
        if !found_it_gone(&error) || !wakes() {
            return Err(error);
        }
        match self.settled(sandbox.name()).await? {
            Settled::Ended(folder, lock) if folder.is_suspended() => self.start_locked(folder, lock).await.map(drop),
            // Another client has been quicker.
            Settled::Running(now) if !now.is_same(sandbox) && !error.may_have_run() => Ok(()),
            Settled::Running(_) | Settled::Ended(..) => Err(error),
        }
    }

    /// Lets a paused or a suspended sandbox go on.
    pub async fn resume_or_wake(&self, name: &Name) -> Result {
        let sandbox = self.open(name)?;
        if sandbox.folder.is_suspended() { self.start(name).await.map(drop) } else { sandbox.resume().await }
    }

    /// The folder's lock is held, and no keeper lives. A failure leaves it suspended, unless its guest has run.
    pub(crate) async fn wake_locked(&self, folder: SandboxFolder, lock: File, spec: &Spec) -> Result<Sandbox> {
        let name = folder.name();
        let is_whole = || {
            if folder.disk().metadata().map_err(berth_model::at(folder.disk()))?.len() != spec.options.disk {
                return Err(Error::new(Code::Damaged, "its disk is truncated"));
            }
            self.host().check_snapshot(folder.suspension().path())
        };
        is_whole().map_err(|error: Error| {
            let remedy = format!("`berth stop {name}` gives up its memory and keeps its disk");
            Error::from(Refusal::new(error.code(), format!("sandbox {name} cannot be woken: {error}; {remedy}")))
        })?;
        let boot = Boot { kind: BootKind::Wake, ..self.launcher().plan(spec, folder.status()?.generation + 1)? };
        self.launcher().start(folder, lock, spec, boot, Call::Ready).await?.ready().await
    }

    /// Makes a sandbox that is suspended one that has merely stopped.
    pub(crate) async fn stop_suspended(&self, name: &Name) -> Result {
        let folder = self.home().sandbox(name);
        if !folder.is_suspended() {
            return Ok(());
        }
        let _lock = acquire(&folder, SandboxFolder::lock).await?;
        if Keeper::find(&folder)?.is_some() {
            return Err(Error::new(Code::StillRunning, format!("sandbox {name} has just been woken; stop it again")));
        }
        folder.discard_suspension()?;
        let why = "it was stopped on request while it was suspended";
        folder.write_status(&folder.written_status()?.ended(State::Stopped, why.into()))
    }
}
