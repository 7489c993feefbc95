//! The cache of what a new sandbox starts from: blank disks, and snapshots of guests that have booted on one.
//!
//! Nothing here is synced, so an entry is good only until the host reboots.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use berth_model::{Result, at};
use ring::digest::{SHA256, digest};
use tracing::warn;

use crate::files;
use crate::snapshots::SavedMachine;
use crate::staging::Staging;

/// The least recently used go first.
const KEPT: usize = 12;
const HOST_BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

#[derive(Debug, Clone)]
pub struct Templates(PathBuf);

/// The place of one entry, whether or not it is there.
#[derive(Debug, Clone)]
pub struct CacheEntry {
    cache: Templates,
    saved: SavedMachine,
}

impl Templates {
    pub(crate) fn new(folder: PathBuf) -> Self {
        Self(folder)
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    /// Enough of a file's metadata to tell that it has not changed.
    pub fn stamp(path: &Path) -> Result<String> {
        let file = path.metadata().map_err(at(path))?;
        Ok(format!("{} {} {}.{}\n", file.ino(), file.len(), file.mtime(), file.mtime_nsec()))
    }

    /// `key` is all that the entry's contents depend on.
    pub fn entry(&self, key: &str) -> Result<CacheEntry> {
        let host_boot = fs::read_to_string(HOST_BOOT_ID).map_err(at(HOST_BOOT_ID))?;
        let sum = digest(&SHA256, format!("{host_boot}{key}").as_bytes());
        let saved = SavedMachine::at(self.0.join(hex::encode(&sum.as_ref()[..16])));
        Ok(CacheEntry { cache: self.clone(), saved })
    }

    pub fn clear(&self) -> Result {
        Staging::sweep(&self.0)?;
        self.keep_newest(0)
    }

    fn keep_newest(&self, count: usize) -> Result {
        let mut by_use = Vec::new();
        for entry in files::entries(&self.0)?.into_iter().filter(|entry| !entry.name.starts_with('.')) {
            if let Some(folder) = files::if_present(&entry.path, entry.path.metadata())? {
                by_use.push((folder.modified()?, entry.path));
            }
        }
        by_use.sort();
        for (_, path) in by_use.iter().rev().skip(count) {
            if let Err(error) = files::remove_tree(path) {
                warn!(%error, "cannot remove a template");
            }
        }
        Ok(())
    }
}

fn stamps_file(saved: &SavedMachine) -> PathBuf {
    saved.path().join("stamps")
}

fn stamps(saved: &SavedMachine) -> Result<String> {
    // A blank disk comes with no machine.
    let files = [saved.state(), saved.memory(), saved.disk()];
    files.iter().filter(|path| path.exists()).map(|path| Templates::stamp(path)).collect()
}

impl CacheEntry {
    pub fn saved(&self) -> &SavedMachine {
        &self.saved
    }

    /// The pages that a guest writes soon after its restore. The first such guest's keeper adds it.
    pub fn working_set(&self) -> PathBuf {
        self.saved.path().join("working-set")
    }

    pub fn stage(&self) -> Result<Staging> {
        Staging::new(&self.cache.0)
    }

    /// Records the staged files for [`CacheEntry::verified_stamps`]. If another keeper was quicker, its copy stands.
    pub fn publish(&self, staging: Staging) -> Result {
        let staged = SavedMachine::at(staging.path());
        fs::write(stamps_file(&staged), stamps(&staged)?).map_err(at(staging.path()))?;
        match staging.publish(self.saved.path()) {
            Err(error) if error.kind() != io::ErrorKind::DirectoryNotEmpty => Err(at(self.saved.path())(error)),
            _ => self.cache.keep_newest(KEPT),
        }
    }

    /// What identifies the entry that is there now; `None` if there is none, or its files have changed.
    pub fn verified_stamps(&self) -> Result<Option<String>> {
        let Some(recorded) = files::read(&stamps_file(&self.saved))? else { return Ok(None) };
        let present = stamps(&self.saved)?;
        Ok((present.as_bytes() == recorded).then_some(present))
    }

    pub fn mark_used(&self) -> Result {
        let touched = File::open(self.saved.path()).and_then(|folder| folder.set_modified(SystemTime::now()));
        files::if_present(self.saved.path(), touched).map(drop)
    }

    pub fn discard(&self) -> Result {
        files::remove_tree(self.saved.path())
    }
}
