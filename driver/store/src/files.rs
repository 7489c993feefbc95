//! Small operations on files. Only a file's absence is taken for an answer; every other error is passed on.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use berth_model::{Error, Result, at};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

pub fn make_folder(path: &Path) -> Result {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(at(path))
}

/// Opens a file for reading and writing, and creates it for the user alone.
pub fn private() -> OpenOptions {
    let mut options = File::options();
    options.mode(0o600).read(true).write(true).create(true);
    options
}

/// `None` if the operation on `path` failed because that is not there.
pub fn if_present<T>(path: &Path, result: io::Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(at(path)(error)),
    }
}

pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    if_present(path, fs::read(path))
}

/// Of a file or a folder.
pub fn sync(path: &Path) -> Result {
    File::open(path).and_then(|file| file.sync_all()).map_err(at(path))
}

pub fn sync_and_evict(path: &Path) -> Result {
    let file = File::open(path).and_then(|file| file.sync_all().map(|()| file)).map_err(at(path))?;
    posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).map_err(at(path))
}

/// Of a folder, and of all that is directly in it.
pub fn sync_with_entries(folder: &Path) -> Result {
    entries(folder)?.iter().try_for_each(|entry| sync(&entry.path))?;
    sync(folder)
}

pub fn remove(path: &Path) -> Result {
    if_present(path, fs::remove_file(path)).map(drop)
}

pub fn remove_tree(path: &Path) -> Result {
    if_present(path, fs::remove_dir_all(path)).map(drop)
}

/// Removes a file or a folder, whichever is there.
pub fn remove_any(path: &Path) -> Result {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::IsADirectory => remove_tree(path),
        result => if_present(path, result).map(drop),
    }
}

#[derive(Debug)]
pub struct Entry {
    pub name: String,
    pub path: PathBuf,
}

/// What is in a folder; nothing if there is none.
pub fn entries(folder: &Path) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for entry in if_present(folder, folder.read_dir())?.into_iter().flatten() {
        let entry = entry.map_err(at(folder))?;
        entries.push(Entry { name: entry.file_name().to_string_lossy().into(), path: entry.path() });
    }
    Ok(entries)
}

/// Whether to wait for a lock that another process holds. If not, the error is one that [`is_busy`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Yes,
    No,
}

/// Locks a file or a folder until the result is closed.
pub fn lock(path: &Path, wait: Wait) -> io::Result<File> {
    lock_open(File::open(path)?, wait)
}

pub fn lock_open(file: File, wait: Wait) -> io::Result<File> {
    match wait {
        Wait::Yes => file.lock()?,
        Wait::No => file.try_lock()?,
    }
    Ok(file)
}

pub fn is_busy(error: &Error) -> bool {
    matches!(error, Error::File { error, .. } if error.kind() == io::ErrorKind::WouldBlock)
}
