//! Small private files that a front keeps, in the home or beside a sandbox.

use std::collections::BTreeSet;
use std::fs::DirBuilder;
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use berth_model::{Result, at};

use crate::atomic::AtomicWrite;
use crate::files;

/// Each name is safe in a path.
#[derive(Debug, Clone)]
pub struct Notes(pub(crate) PathBuf);

impl Notes {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn names(&self) -> Result<BTreeSet<String>> {
        Ok(files::entries(&self.0)?.into_iter().map(|entry| entry.name).collect())
    }

    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        files::read(&self.path(name))
    }

    /// It is not synced, and fails if the sandbox that it belongs to has been removed.
    pub fn write(&self, name: &str, bytes: &[u8]) -> Result {
        match DirBuilder::new().mode(0o700).create(&self.0) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(at(&self.0)(error)),
            _ => {}
        }
        let path = self.path(name);
        AtomicWrite::to(&path).synced(false).write(bytes).map_err(at(&path))
    }

    /// One that is made once, and synced. Of two processes that make it at once, both get the same.
    pub fn read_or_make(&self, name: &str, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        if let Some(bytes) = self.read(name)? {
            return Ok(bytes);
        }
        files::make_folder(&self.0)?;
        let path = self.path(name);
        AtomicWrite::to(&path).keep_existing().write(&make()?).map_err(at(&path))?;
        std::fs::read(&path).map_err(at(&path))
    }

    pub fn remove(&self, name: &str) -> Result {
        files::remove(&self.path(name))
    }
}
