//! A folder that is filled under a hidden name, and then appears whole.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use berth_model::{Result, at};
use tracing::warn;

use crate::files::{self, Wait};
use crate::random;

const PREFIX: &str = ".new";

/// It is removed when it is dropped, or by a later [`Staging::sweep`] if its maker was killed.
#[derive(Debug)]
pub struct Staging {
    folder: tempfile::TempDir,
    _lock: File,
}

impl Staging {
    pub fn new(parent: &Path) -> Result<Self> {
        files::make_folder(parent)?;
        Self::sweep(parent)?;
        let _no_sweep = files::lock(parent, Wait::Yes).map_err(at(parent))?;
        let mut builder = tempfile::Builder::new();
        let folder = builder.prefix(PREFIX).permissions(Permissions::from_mode(0o700)).tempdir_in(parent);
        let folder = folder.map_err(at(parent))?;
        Ok(Self { _lock: files::lock(folder.path(), Wait::Yes).map_err(at(parent))?, folder })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Fails if a folder with anything in it has that name.
    pub fn publish(mut self, path: &Path) -> io::Result<()> {
        fs::rename(self.path(), path)?;
        self.folder.disable_cleanup(true);
        Ok(())
    }

    /// Removes a published folder. It loses its name first, so that a half-removed one is never listed.
    pub fn retire(path: &Path) -> Result {
        Self::retire_locked(path, ())
    }

    /// As [`Staging::retire`], with a lock on the folder that lasts until that has lost its name.
    pub(crate) fn retire_locked<Lock>(path: &Path, lock: Lock) -> Result {
        let hidden = path.with_file_name(format!("{PREFIX}{}", random::hex::<6>()));
        fs::rename(path, hidden).map_err(at(path))?;
        drop(lock);
        Self::sweep(&path.with_file_name(""))
    }

    /// Removes the abandoned staging folders in `parent`.
    pub fn sweep(parent: &Path) -> Result {
        let _no_new_ones = files::if_present(parent, files::lock(parent, Wait::Yes))?;
        for entry in files::entries(parent)?.iter().filter(|entry| entry.name.starts_with(PREFIX)) {
            // What cannot be removed only takes room, so it must not hold up the work that came to tidy.
            if let Err(error) = remove_if_abandoned(&entry.path) {
                warn!(%error, "cannot remove an unfinished folder");
            }
        }
        Ok(())
    }
}

fn remove_if_abandoned(path: &Path) -> Result {
    match files::if_present(path, files::lock(path, Wait::No)) {
        Ok(Some(_abandoned)) => files::remove_tree(path),
        Err(error) if !files::is_busy(&error) => Err(error),
        _ => Ok(()),
    }
}
