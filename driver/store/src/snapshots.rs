//! Snapshots. Each is a folder with a machine's state and memory, its disks, its ledger and its description.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use berth_model::{Code, Error, Name, Result, SnapshotInfo, at};
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use tracing::warn;

use crate::atomic::AtomicWrite;
use crate::records::snapshot::{NamesRecord, SnapshotDescription, SnapshotRecord};
use crate::staging::Staging;
use crate::{files, format};

const NAMES: &str = "names.json";

/// The folder of a snapshot or of a boot template.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SavedMachine(PathBuf);

impl SavedMachine {
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self(folder.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn state(&self) -> PathBuf {
        self.0.join("state")
    }

    pub fn memory(&self) -> PathBuf {
        self.0.join("memory")
    }

    pub fn disk(&self) -> PathBuf {
        self.0.join("disk")
    }

    pub fn image(&self) -> PathBuf {
        self.0.join("image")
    }

    pub fn ledger(&self) -> PathBuf {
        self.0.join("processes.jsonl")
    }

    /// That of the authority which the saved processes trust, if there is one.
    pub fn authority_key(&self) -> PathBuf {
        self.0.join("authority.key")
    }

    /// What the keeper had resolved for the guest, which may go on using those addresses.
    pub fn resolved_names(&self) -> Result<Vec<(IpAddr, String)>> {
        let record: Option<NamesRecord> = format::read(&self.0.join(NAMES))?;
        Ok(record.map(|record| record.names).unwrap_or_default())
    }

    pub fn save_resolved_names(&self, names: Vec<(IpAddr, String)>) -> Result {
        let path = self.0.join(NAMES);
        let line = format::encode(&NamesRecord { names }, Vec::new()).map_err(at(&path))?;
        AtomicWrite::to(&path).synced(false).write(&line).map_err(at(&path))
    }

    fn description_file(&self) -> PathBuf {
        self.0.join("snapshot.json")
    }

    pub fn description(&self) -> Result<Option<SnapshotDescription>> {
        Ok(format::read::<SnapshotRecord>(&self.description_file())?.map(Into::into))
    }

    pub fn describe(&self, description: SnapshotDescription) -> Result {
        let path = self.description_file();
        let record = SnapshotRecord::from(description);
        let line = format::encode(&record, record.features()).map_err(at(&path))?;
        AtomicWrite::to(&path).synced(false).write(&line).map_err(at(&path))
    }

    /// What its memory and disk take on the host.
    fn size(&self) -> Result<u64> {
        let mut bytes = 0;
        for path in [self.memory(), self.disk()] {
            bytes += files::if_present(&path, path.metadata())?.map_or(0, |file| file.blocks() * 512);
        }
        Ok(bytes)
    }
}

#[derive(Debug, Clone)]
pub struct Snapshots(PathBuf);

impl Snapshots {
    pub(crate) fn new(folder: PathBuf) -> Self {
        Self(folder)
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    fn path(&self, name: &Name) -> PathBuf {
        self.0.join(name.to_string())
    }

    pub fn exists(&self, name: &Name) -> Result<bool> {
        self.path(name).try_exists().map_err(at(self.path(name)))
    }

    pub fn open(&self, name: &Name) -> Result<SavedMachine> {
        if self.exists(name)? { Ok(SavedMachine(self.path(name))) } else { Err(Error::NoSuchSnapshot(name.clone())) }
    }

    pub fn stage(&self) -> Result<Staging> {
        Staging::new(&self.0)
    }

    /// Syncs a staged snapshot, and gives it its name.
    pub fn publish(&self, staging: Staging, name: &Name) -> Result {
        files::sync_with_entries(staging.path())?;
        match staging.publish(&self.path(name)) {
            Ok(()) => files::sync(&self.0),
            Err(_) if self.exists(name)? => Err(Error::NameTaken(name.clone())),
            Err(error) => Err(at(self.path(name))(error)),
        }
    }

    /// As [`Snapshots::publish`], but one that has the name gives way, in one step.
    pub fn publish_over(&self, staging: Staging, name: &Name) -> Result {
        if !self.exists(name)? {
            return self.publish(staging, name);
        }
        if let Err(newer @ Error::Format { .. }) = self.open(name)?.description() {
            return Err(newer);
        }
        files::sync_with_entries(staging.path())?;
        let path = self.path(name);
        // The old one then goes with the staging folder.
        renameat2(AT_FDCWD, staging.path(), AT_FDCWD, &path, RenameFlags::RENAME_EXCHANGE).map_err(at(&path))?;
        files::sync(&self.0)
    }

    pub fn list(&self) -> Result<Vec<SnapshotInfo>> {
        let mut all = Vec::new();
        for entry in files::entries(&self.0)? {
            let Ok(name) = entry.name.parse() else { continue };
            let saved = SavedMachine(entry.path);
            let SnapshotDescription { created_at, spec, disk_only, .. } = match saved.description() {
                Ok(Some(description)) => description,
                // It has just been removed.
                Ok(None) if !saved.path().exists() => continue,
                Err(error) if error.code() != Code::Damaged => return Err(error),
                Ok(None) | Err(_) => {
                    warn!("snapshot {name} is damaged; remove it with `berth snapshots rm {name}`");
                    continue;
                }
            };
            all.push(SnapshotInfo {
                name,
                sandbox: spec.name,
                image: spec.image,
                created_at,
                size_bytes: saved.size()?,
                disk_only,
            });
        }
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    /// A damaged snapshot can be removed, but not one of a newer format.
    pub fn remove(&self, name: &Name) -> Result {
        let saved = self.open(name)?;
        if let Err(newer @ Error::Format { .. }) = saved.description() {
            return Err(newer);
        }
        Staging::retire(saved.path())
    }

    /// Removes what killed commands have left.
    pub fn sweep(&self) -> Result {
        Staging::sweep(&self.0)
    }
}
