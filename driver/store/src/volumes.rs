//! Named volumes. Each is a folder with an ext4 disk.
//!
//! A machine has the disk's lock, shared if it only reads, so that is free once the machine has died. A sandbox that is
//! suspended has no lock, and its claim is seen from its spec.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use berth_model::{Code, Error, Name, Result, at, text};
use serde::{Deserialize, Serialize};

use crate::atomic::AtomicWrite;
use crate::ext4::make_file_system;
use crate::files::{self, Wait};
use crate::format;
use crate::sandbox::SandboxFolder;
use crate::staging::Staging;

const DISK: &str = "disk";
const RECORD: &str = "volume.json";

#[derive(Serialize, Deserialize)]
struct VolumeRecord {
    created_at: String,
}

/// A sandbox, or the helper of one, that has a volume among its mounts.
#[derive(Debug)]
pub struct Mounter {
    pub folder: SandboxFolder,
    pub read_only: bool,
}

impl Mounter {
    /// The error for another that wants the volume.
    pub(crate) fn holds(&self, volume: &Name) -> Error {
        let holder = self.folder.name();
        let use_of_it = if self.read_only { "read" } else { "written" };
        let state = if self.folder.is_suspended() { ", which is suspended" } else { "" };
        let remedy = format!("run `berth stop {holder}` first, or mount it with :ro in both");
        Error::new(
            Code::VolumeInUse,
            format!("volume {volume} is being {use_of_it} by sandbox {holder}{state}; {remedy}"),
        )
    }
}

#[derive(Debug, Clone)]
pub struct Volumes(PathBuf);

#[derive(Debug, Clone)]
pub struct VolumeFolder(PathBuf);

impl Volumes {
    pub(crate) fn new(folder: PathBuf) -> Self {
        Self(folder)
    }

    /// In order.
    pub fn names(&self) -> Result<Vec<Name>> {
        let mut names: Vec<Name> = files::entries(&self.0)?.iter().flat_map(|entry| entry.name.parse()).collect();
        names.sort();
        Ok(names)
    }

    pub fn open(&self, name: &Name) -> Result<VolumeFolder> {
        let path = self.0.join(name.to_string());
        if path.try_exists().map_err(at(&path))? {
            return Ok(VolumeFolder(path));
        }
        Err(Error::new(Code::NoSuchVolume, format!("there is no volume {name}; `berth volume ls` lists them")))
    }

    /// Tells whether it has made the volume. One that is there stays as it is.
    pub fn create(&self, name: &Name, bytes: u64) -> Result<bool> {
        if self.open(name).is_ok() {
            return Ok(false);
        }
        let staging = Staging::new(&self.0)?;
        make_file_system(&staging.path().join(DISK), bytes)?;
        let record = staging.path().join(RECORD);
        let line = format::encode(&VolumeRecord { created_at: text::timestamp(SystemTime::now()) }, Vec::new())?;
        AtomicWrite::to(&record).write(&line).map_err(at(&record))?;
        match staging.publish(&self.0.join(name.to_string())) {
            Ok(()) => files::sync(&self.0).map(|()| true),
            Err(_) if self.open(name).is_ok() => Ok(false),
            Err(error) => Err(at(&self.0)(error)),
        }
    }

    /// Removes what killed commands have left.
    pub fn sweep(&self) -> Result {
        Staging::sweep(&self.0)
    }
}

impl VolumeFolder {
    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn disk(&self) -> PathBuf {
        self.0.join(DISK)
    }

    /// `None` if its record is damaged, which the volume can do without.
    pub fn created_at(&self) -> Result<Option<String>> {
        match format::read::<VolumeRecord>(&self.0.join(RECORD)) {
            Err(error) if error.code() == Code::Damaged => Ok(None),
            record => Ok(record?.map(|record| record.created_at)),
        }
    }

    /// Its size in the guest, and what it takes on the host.
    pub fn sizes(&self) -> Result<(u64, u64)> {
        let disk = files::if_present(&self.disk(), self.disk().metadata())?;
        Ok(disk.map_or((0, 0), |disk| (disk.len(), disk.blocks() * 512)))
    }

    /// Held for a moment by whoever takes the volume or removes it.
    pub fn lock(&self) -> Result<File> {
        files::lock(&self.0, Wait::Yes).map_err(at(&self.0))
    }

    /// Held by whoever has its journal replayed.
    pub fn lock_for_recovery(&self) -> Result<File> {
        let path = self.0.join("recovery.lock");
        files::private().open(&path).and_then(|file| files::lock_open(file, Wait::Yes)).map_err(at(&path))
    }

    /// Opens the disk for a machine.
    pub fn attach(&self, read_only: bool, wait: Wait) -> Result<File> {
        let attach = || {
            let disk = File::options().read(true).write(!read_only).open(self.disk())?;
            match (read_only, wait) {
                (false, _) => files::lock_open(disk, wait),
                (true, Wait::Yes) => disk.lock_shared().map(|()| disk),
                (true, Wait::No) => Ok(disk.try_lock_shared().map(|()| disk)?),
            }
        };
        attach().map_err(at(self.disk()))
    }

    fn dirty_mark(&self) -> PathBuf {
        self.0.join("dirty")
    }

    /// Whether a writer has it, or has ended without closing it. Its journal then holds writes that no reader can see.
    pub fn is_dirty(&self) -> bool {
        self.dirty_mark().exists()
    }

    pub fn set_dirty(&self, dirty: bool) -> Result {
        if !dirty {
            return files::remove(&self.dirty_mark());
        }
        files::private().open(self.dirty_mark()).map_err(at(self.dirty_mark()))?;
        files::sync(&self.0)
    }

    /// Its lock must be held. A damaged volume can be removed, but not one of a newer format.
    pub fn remove(&self, lock: File) -> Result {
        self.created_at()?;
        Staging::retire_locked(&self.0, lock)
    }
}
