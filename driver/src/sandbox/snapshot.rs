//! Snapshots: a folder with a machine's state and memory, its disks and its ledger.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use berth_vmm::{Snapshot, SnapshotFiles};
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use super::call::Call;
use super::launch::{self, Boot};
use super::spec::Spec;
use crate::error::{Error, Result, at, invalid};
use crate::stored::{self, Staging, blocking};
use crate::{Berth, EngineChoice, Name, Sandbox, ssh, text};

const DESCRIPTION: &str = "snapshot.json";

#[derive(Debug, Serialize, Deserialize)]
struct Description {
    created_at: String,
    generation: u64,
    spec: Spec,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SnapshotInfo {
    pub name: Name,
    pub sandbox: Name,
    pub image: String,
    pub created_at: String,
    /// What its memory and disk take on the host.
    pub size_bytes: u64,
}

/// Reads and checks the machine in a snapshot's or a template's folder.
pub fn open_machine(folder: &Path) -> Result<Snapshot> {
    let open = |name| File::open(folder.join(name)).map_err(at(folder.join(name)));
    Ok(Snapshot::open(SnapshotFiles { state: open("state")?, memory: open("memory")? })
        .map_err(berth_vmm::Error::from)?)
}

impl Berth {
    fn snapshot_path(&self, name: &Name) -> PathBuf {
        self.path("snapshots").join(name.to_string())
    }

    async fn stage(&self, sandbox: &Sandbox) -> Result<Staging> {
        let staging = Staging::new(&self.path("snapshots"))?;
        let description =
            Description { created_at: text::now(), generation: sandbox.generation(), spec: sandbox.folder.spec()? };
        sandbox.ask::<()>(Call::Snapshot(staging.path().into())).await?;
        fs::hard_link(sandbox.folder.image(), staging.path().join("image")).map_err(at(staging.path()))?;
        stored::write(&staging.path().join(DESCRIPTION), &description, false)?;
        Ok(staging)
    }

    /// Saves a running sandbox with its processes. The sandbox goes on.
    pub async fn snapshot(&self, sandbox: &Sandbox, name: &Name) -> Result {
        let (path, taken) = (self.snapshot_path(name), Error::NameTaken(name.clone()));
        if path.exists() {
            return Err(taken);
        }
        let staging = self.stage(sandbox).await?;
        blocking(move || {
            stored::entries(staging.path())
                .try_for_each(|(_, file)| File::open(&file).and_then(|open| open.sync_all()).map_err(at(&file)))?;
            staging.publish(&path).map_err(|error| if path.exists() { taken } else { at(&path)(error) })
        })
        .await
    }

    /// Resumes a snapshot as a new sandbox, or in place of the one that it was taken of.
    pub async fn restore(&self, snapshot: &Name, name: &Name) -> Result<Sandbox> {
        let path = self.snapshot_path(snapshot);
        if path.exists() {
            self.restore_from(&path, name, true).await
        } else {
            Err(Error::NoSuchSnapshot(snapshot.clone()))
        }
    }

    /// Makes copies of a running sandbox, which share its memory until they write to it.
    pub async fn fork(&self, sandbox: &Sandbox, names: &[Name]) -> Result<Vec<Sandbox>> {
        let taken = |(index, name): &(usize, &Name)| self.open(name).is_ok() || names[..*index].contains(name);
        if let Some((_, name)) = names.iter().enumerate().find(taken) {
            return Err(Error::NameTaken(name.clone()));
        }
        let (staging, mut forks) = (self.stage(sandbox).await?, Vec::new());
        for name in names {
            forks.push(self.restore_from(staging.path(), name, false).await?);
        }
        Ok(forks)
    }

    async fn restore_from(&self, path: &Path, name: &Name, may_replace: bool) -> Result<Sandbox> {
        let Some(Description { generation, mut spec, .. }) = stored::read(&path.join(DESCRIPTION))? else {
            return invalid("the snapshot has no description; remove it and take another");
        };
        open_machine(path)?.check_cpu()?;
        if path.join("disk").metadata().map_err(at(path))?.len() != spec.options.disk {
            return invalid("the snapshot's disk is truncated; remove it and take another");
        }
        let folder = self.folder(name);
        let replacing = may_replace && folder.spec().is_ok_and(|present| present.id == spec.id);
        if !replacing {
            (spec.id, spec.name, spec.created_at) = (hex::encode(text::random::<8>()), name.clone(), text::now());
            // The original may still have the host's ports.
            (spec.options.ports, spec.options.hostname) = (Vec::new(), None);
        }
        (spec.host_seed, spec.options.engine) = (text::random(), EngineChoice::Kvm);
        (spec.options.auto_remove, spec.options.tethered) = (false, false);
        let boot = launch::plan(self.settings(), &spec, 0)?;
        let lock = if replacing { folder.lock().await? } else { folder.claim().await? };
        let fill = async {
            // Nothing is ended until the new disk is there.
            let (from, disk) = (path.join("disk"), folder.file("disk.restored"));
            stored::copy_sparse(&from, &disk)?;
            folder.kill(Signal::SIGUSR2).await?;
            fs::rename(disk, folder.disk()).map_err(at(&folder.path))?;
            stored::copy_sparse(&path.join("processes.jsonl"), &folder.ledger())?;
            if !replacing {
                fs::hard_link(path.join("image"), folder.image()).map_err(at(&folder.path))?;
            }
            ssh::trust(&folder.home, name, &spec.host_seed)?;
            folder.write_spec(&spec)
        };
        fill.await.inspect_err(|_| _ = (!replacing).then(|| folder.erase()))?;
        let generation = generation.max(folder.status()?.generation) + 1;
        let boot = Boot { generation, snapshot: Some(path.into()), new: !replacing, ..boot };
        launch::start(self.settings(), folder, lock, &spec, boot, Call::Ready).await?.ready().await
    }

    pub fn snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        let mut all = Vec::new();
        for (name, path) in stored::entries(&self.path("snapshots")) {
            let Ok(name) = name.parse() else { continue };
            let Some(Description { created_at, spec, .. }) = stored::read(&path.join(DESCRIPTION))? else { continue };
            let size_bytes = ["memory", "disk"]
                .iter()
                .flat_map(|file| path.join(file).metadata())
                .map(|file| file.blocks() * 512)
                .sum();
            all.push(SnapshotInfo { name, sandbox: spec.name, image: spec.image, created_at, size_bytes });
        }
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    /// Sandboxes that were restored from it are not affected.
    pub fn remove_snapshot(&self, name: &Name) -> Result {
        let path = self.snapshot_path(name);
        if let Err(newer @ Error::Format { .. }) = stored::read::<Description>(&path.join(DESCRIPTION)) {
            return Err(newer);
        }
        // It loses its name first, so that a half-removed one is never listed.
        let doomed = self.path("snapshots").join(format!(".new{}", hex::encode(text::random::<6>())));
        fs::rename(&path, doomed)
            .map_err(|error| if path.exists() { at(&path)(error) } else { Error::NoSuchSnapshot(name.clone()) })?;
        stored::sweep(&self.path("snapshots"));
        Ok(())
    }
}
