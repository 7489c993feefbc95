//! Takes snapshots, and resumes them.

use std::fs;

use berth_model::call::{Boot, BootKind, Call, KeeperSignal};
use berth_model::{
    Capability, Code, DiskKind, EngineChoice, Error, Name, OnDisconnect, Options, Pod, Result, SnapshotInfo, Spec,
    View, at,
};
use berth_store::output::OutputWriter;
use berth_store::records::SnapshotDescription;
use berth_store::{ImageDisk, LedgerFile, SandboxFolder, SavedMachine, Staging, copy_sparse, random};
use tracing::warn;

use crate::blocking::{self, acquire};
use crate::client::{Client, Settled};
use crate::launch::{abandon_if, first_call};
use crate::sandbox::Sandbox;
use crate::secrets::{self, copy_authority_key};
use crate::spec::{check_options, new_id, now};

/// Changes a copy's options before it runs. A saved memory fits only the CPUs, memory, disk and mounts that it had.
pub type Adjust<'a> = &'a (dyn Fn(&mut Options) + Sync);

fn damaged(what: &str) -> Error {
    Error::new(Code::Damaged, format!("{what}; remove it and take another"))
}

/// What a saved machine is resumed for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Restore,
    Fork,
    /// Nobody needs the saved disk afterwards, so the copy takes it.
    LastFork,
}

/// The copies of a fork that is not complete. Any that an interruption leaves are named.
struct Forks(Vec<Sandbox>);

impl Drop for Forks {
    fn drop(&mut self) {
        for fork in &self.0 {
            warn!("the copy {} was made, and runs on", fork.name());
        }
    }
}

impl Client {
    /// Saves a running sandbox with its processes. The sandbox goes on.
    pub async fn snapshot(&self, sandbox: &Sandbox, name: &Name) -> Result {
        self.publish(name, self.stage(sandbox, false)).await
    }

    /// Saves a sandbox's disk, whether or not that runs. A restore boots from it.
    pub async fn snapshot_disk(&self, sandbox: &Name, name: &Name) -> Result {
        self.publish(name, self.stage_disk(sandbox)).await
    }

    /// As the two above, but any snapshot of that name gives way once the new one has been taken.
    pub async fn snapshot_over(&self, sandbox: &Sandbox, name: &Name, disk_only: bool) -> Result {
        let staging = if disk_only { self.stage_disk(sandbox.name()).await } else { self.stage(sandbox, false).await }?;
        let (snapshots, name) = (self.home().snapshots(), name.clone());
        blocking::run(move || snapshots.publish_over(staging, &name)).await
    }

    async fn publish(&self, name: &Name, stage: impl Future<Output = Result<Staging>>) -> Result {
        let snapshots = self.home().snapshots();
        if snapshots.exists(name)? {
            return Err(Error::NameTaken(name.clone()));
        }
        let staging = stage.await?;
        let name = name.clone();
        blocking::run(move || snapshots.publish(staging, &name)).await
    }

    /// Resumes a snapshot as a new sandbox, or in place of the one that it was taken of.
    pub async fn restore(&self, snapshot: &Name, name: &Name) -> Result<Sandbox> {
        self.restore_with(snapshot, name, &|_| {}).await
    }

    pub async fn restore_with(&self, snapshot: &Name, name: &Name, adjust: Adjust<'_>) -> Result<Sandbox> {
        self.resume(&self.home().snapshots().open(snapshot)?, name, Purpose::Restore, adjust).await
    }

    /// Makes copies of a running sandbox, which share its memory until they write to it. It makes all or none.
    pub async fn fork(&self, sandbox: &Sandbox, names: &[Name]) -> Result<Vec<Sandbox>> {
        self.fork_with(sandbox, names, &|_| {}).await
    }

    pub async fn fork_with(&self, sandbox: &Sandbox, names: &[Name], adjust: Adjust<'_>) -> Result<Vec<Sandbox>> {
        self.fork_from(names, self.stage(sandbox, false), adjust).await
    }

    /// Boots new sandboxes on copies of a sandbox's disk, whether or not that runs. It makes all or none.
    pub async fn fork_disk(&self, sandbox: &Name, names: &[Name]) -> Result<Vec<Sandbox>> {
        self.fork_from(names, self.stage_disk(sandbox), &|_| {}).await
    }

    async fn fork_from(
        &self,
        names: &[Name],
        stage: impl Future<Output = Result<Staging>>,
        adjust: Adjust<'_>,
    ) -> Result<Vec<Sandbox>> {
        for (index, name) in names.iter().enumerate() {
            if self.open(name).is_ok() || names[..index].contains(name) {
                return Err(Error::NameTaken(name.clone()));
            }
        }
        let staging = stage.await?;
        let mut forks = Forks(Vec::new());
        for name in names {
            let purpose = if Some(name) == names.last() { Purpose::LastFork } else { Purpose::Fork };
            match self.resume(&SavedMachine::at(staging.path()), name, purpose, adjust).await {
                Ok(fork) => forks.0.push(fork),
                Err(error) => {
                    self.remove_forks(&mut forks).await;
                    return Err(error);
                }
            }
        }
        Ok(std::mem::take(&mut forks.0))
    }

    async fn remove_forks(&self, forks: &mut Forks) {
        while let Some(fork) = forks.0.last() {
            if let Err(error) = self.remove(fork.name(), true).await {
                return warn!(%error, "cannot remove a copy");
            }
            forks.0.pop();
        }
    }

    /// The secrets of a snapshot whose values a restore would take from this process's variables.
    pub fn variables_for_secrets(&self, taken: &Spec) -> Result<Vec<String>> {
        let mut spec = taken.clone();
        secrets::fill_from_origin(&mut spec, &self.home().sandbox(&taken.name))?;
        Ok(spec
            .options
            .secrets
            .into_iter()
            .filter(|secret| secret.value.is_empty())
            .map(|secret| secret.name)
            .collect())
    }

    pub fn snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        self.home().snapshots().list()
    }

    /// Sandboxes that were restored from it are not affected.
    pub fn remove_snapshot(&self, name: &Name) -> Result {
        self.home().snapshots().remove(name)
    }

    async fn stage(&self, sandbox: &Sandbox, disk_only: bool) -> Result<Staging> {
        let staging = self.home().snapshots().stage()?;
        let path = staging.path().to_owned();
        sandbox.ask::<()>(if disk_only { Call::SnapshotDisk(path) } else { Call::Snapshot(path) }).await?;
        describe(&sandbox.folder, sandbox.generation(), disk_only, &staging).map(|()| staging)
    }

    async fn stage_disk(&self, name: &Name) -> Result<Staging> {
        if self.home().sandbox(name).spec()?.options.pod.is_some() {
            return Err(Error::new(Code::Unsupported, Pod::NO_SNAPSHOTS));
        }
        let (folder, lock) = match self.settled(name).await? {
            Settled::Running(sandbox) => {
                sandbox.require(Capability::Update)?;
                return self.stage(&sandbox, true).await;
            }
            Settled::Ended(folder, lock) => (folder, lock),
        };
        self.end_helper(&folder).await?;
        acquire(&folder, SandboxFolder::disk_released).await?;
        let staging = self.home().snapshots().stage()?;
        blocking::run(move || {
            let _lock = lock;
            let saved = SavedMachine::at(staging.path());
            copy_sparse(&folder.disk(), &saved.disk())?;
            LedgerFile::save(&saved.ledger(), &LedgerFile::load(&folder.ledger())?)?;
            OutputWriter::new(folder.path().into(), 0).save(saved.path())?;
            describe(&folder, folder.status()?.generation, true, &staging).map(|()| staging)
        })
        .await
    }

    fn check(&self, saved: &SavedMachine) -> Result<SnapshotDescription> {
        let description = saved.description()?.ok_or_else(|| damaged("the snapshot has no description"))?;
        if !description.disk_only {
            self.host().check_snapshot(saved.path())?;
        }
        if !berth_image::disk_is_whole(&saved.image())? {
            return Err(damaged("the snapshot's image is damaged"));
        }
        // A disk grows only when it is next booted.
        let may_be_smaller = description.disk_only && description.spec.disk_kind == DiskKind::Grown;
        if saved.disk().metadata().map_err(at(saved.disk()))?.len() != description.spec.options.disk && !may_be_smaller
        {
            return Err(damaged("the snapshot's disk is truncated"));
        }
        Ok(description)
    }

    async fn resume(&self, saved: &SavedMachine, name: &Name, purpose: Purpose, adjust: Adjust<'_>) -> Result<Sandbox> {
        let mut taken = self.check(saved)?;
        let origin = self.home().sandbox(&taken.spec.name);
        secrets::recover(&mut taken.spec, &origin)?;
        let folder = self.home().sandbox(name);
        let replaces = purpose == Purpose::Restore && folder.spec().is_ok_and(|present| present.id == taken.spec.id);
        let mut spec = resumed_spec(if replaces { taken.spec } else { copy_of(taken.spec) }, name, taken.disk_only);
        let before = spec.options.clone();
        adjust(&mut spec.options);
        if spec.options != before {
            spec.options.drop_secret_variables();
            check_options(&spec.options)?;
        }
        let boot = self.launcher().plan(&spec, 0)?;
        let lock = acquire(&folder, if replaces { SandboxFolder::lock } else { SandboxFolder::claim }).await?;
        if let Err(error) = self.fill(&folder, saved, &spec, purpose, replaces).await {
            return Err(abandon_if(!replaces, &folder, error));
        }
        let generation = taken.generation.max(folder.status()?.generation) + 1;
        let (kind, call) = if taken.disk_only {
            (BootKind::DiskOnly, first_call(&spec, View::Nothing, OnDisconnect::Keep))
        } else {
            (BootKind::Usual, Call::Ready)
        };
        let boot = Boot { generation, snapshot: Some(saved.path().into()), kind, new: !replaces, ..boot };
        self.launcher().start(folder, lock, &spec, boot, call).await?.ready().await
    }

    /// Gives a sandbox's folder the files of a snapshot. The folder's lock must be held.
    async fn fill(
        &self,
        folder: &SandboxFolder,
        saved: &SavedMachine,
        spec: &Spec,
        purpose: Purpose,
        replaces: bool,
    ) -> Result {
        // Nothing is ended until the new disk is there.
        self.create_missing_volumes(spec).await?;
        if purpose == Purpose::LastFork {
            fs::rename(saved.disk(), folder.restored_disk()).map_err(at(saved.disk()))?;
        } else {
            copy_sparse(&saved.disk(), &folder.restored_disk())?;
        }
        if replaces {
            self.end_now(folder, KeeperSignal::Replace).await?;
            folder.discard_suspension()?;
        } else {
            folder.link_image(&saved.image())?;
        }
        fs::rename(folder.restored_disk(), folder.disk()).map_err(at(folder.disk()))?;
        copy_sparse(&saved.ledger(), &folder.ledger())?;
        copy_authority_key(&saved.authority_key(), &folder.authority_key())?;
        if self.new_lease.is_some() {
            folder.set_lease(self.new_lease)?;
        }
        folder.write_spec(spec)?;
        self.recover_volumes(folder, spec).await
    }
}

/// Adds the image and the description to what has been saved.
fn describe(folder: &SandboxFolder, generation: u64, disk_only: bool, staging: &Staging) -> Result {
    let saved = SavedMachine::at(staging.path());
    ImageDisk::link(&folder.image(), &saved.image())?;
    if !disk_only {
        copy_authority_key(&folder.authority_key(), &saved.authority_key())?;
    }
    let spec = Spec { guards_suspension: false, ..folder.spec()? };
    saved.describe(SnapshotDescription { created_at: now(), generation, spec, disk_only })
}

fn copy_of(mut spec: Spec) -> Spec {
    // The original may still have the host's ports.
    spec.options.ports.clear();
    spec.options.hostname = None;
    Spec { id: new_id(), created_at: now(), ..spec }
}

fn resumed_spec(mut spec: Spec, name: &Name, disk_only: bool) -> Spec {
    spec.name = name.clone();
    spec.host_seed = random::bytes();
    spec.options.auto_remove = false;
    spec.options.tethered = false;
    if disk_only {
        return spec.at_next_boot();
    }
    spec.options.engine = EngineChoice::Kvm;
    spec
}
