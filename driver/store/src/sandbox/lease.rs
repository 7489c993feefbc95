//! What a front notes beside a sandbox's options: its lease, the request that made it, and more.

use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use berth_model::{Result, at};
use serde::{Deserialize, Serialize};

use super::folder::SandboxFolder;
use crate::atomic::AtomicWrite;
use crate::notes::Notes;
use crate::{files, format};

/// Its file's time is that of the last renewal.
#[derive(Serialize, Deserialize)]
struct LeaseRecord {
    term: Duration,
}

impl SandboxFolder {
    fn lease_file(&self) -> PathBuf {
        self.path().join("lease.json")
    }

    pub fn lease(&self) -> Result<Option<Duration>> {
        let path = self.lease_file();
        // A power cut can leave it empty, and then its holder is gone too.
        let read = |bytes: Vec<u8>| match &bytes[..] {
            [] => Ok(Duration::ZERO),
            bytes => format::decode(bytes, &path).map(|LeaseRecord { term }| term),
        };
        files::read(&path)?.map(read).transpose()
    }

    /// A renewal for the same term takes no room, and so works on a full disk.
    pub fn set_lease(&self, term: Option<Duration>) -> Result {
        let path = self.lease_file();
        match term {
            None => files::remove(&path),
            Some(_) if self.lease().is_ok_and(|present| present == term) => {
                File::open(&path).and_then(|file| file.set_modified(SystemTime::now())).map_err(at(&path))
            }
            Some(term) => {
                let record = format::encode(&LeaseRecord { term }, Vec::new())?;
                AtomicWrite::to(&path).synced(false).write(&record).map_err(at(&path))
            }
        }
    }

    /// By the wall clock, for a sandbox that has no keeper to count the time.
    pub fn lease_has_lapsed(&self) -> Result<bool> {
        let Some(term) = self.lease()? else { return Ok(false) };
        let path = self.lease_file();
        let renewed = files::if_present(&path, path.metadata().and_then(|file| file.modified()))?;
        Ok(renewed.is_some_and(|time| time.elapsed().is_ok_and(|age| age > term)))
    }

    /// A copy of the sandbox has none of them.
    pub fn notes(&self) -> Notes {
        Notes(self.path().join("notes"))
    }

    pub fn has_origin(&self, origin: &str) -> Result<bool> {
        Ok(files::read(&self.path().join("origin"))?.is_some_and(|noted| noted == origin.as_bytes()))
    }

    pub fn note_origin(&self, origin: &str) -> Result {
        let path = self.path().join("origin");
        AtomicWrite::to(&path).synced(false).write(origin.as_bytes()).map_err(at(&path))
    }
}
