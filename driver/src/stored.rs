//! berth's own files: private, versioned, and either whole or absent.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, at};

/// The version of every JSON file and line under a home's `sandboxes` and `snapshots`.
pub const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    value: T,
}

pub fn make_folder(path: &Path) -> Result {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(at(path))
}

pub fn private() -> fs::OpenOptions {
    File::options().mode(0o600).read(true).write(true).create(true).clone()
}

/// One line, with its version.
pub fn encode(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&Versioned { version: VERSION, value })?;
    line.push(b'\n');
    Ok(line)
}

/// One writer at a time. `durable` makes the new text survive a power cut.
pub fn replace(path: &Path, bytes: &[u8], durable: bool) -> Result {
    let unfinished = path.with_added_extension("new");
    let write = |mut file: File| file.write_all(bytes).and_then(|()| if durable { file.sync_data() } else { Ok(()) });
    private()
        .truncate(true)
        .open(&unfinished)
        .and_then(write)
        .and_then(|()| fs::rename(&unfinished, path))
        .map_err(at(path))
}

pub fn write(path: &Path, value: &impl Serialize, durable: bool) -> Result {
    replace(path, &encode(value).map_err(at(path))?, durable)
}

fn read_bytes(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => bytes.map(Some).map_err(at(path)),
    }
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8], path: &Path) -> Result<T> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    match serde_json::from_slice(bytes) {
        Ok(Header { version: found }) if found > VERSION => Err(Error::Format { path: path.into(), found }),
        _ => serde_json::from_slice(bytes).map_err(at(path)),
    }
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    read_bytes(path)?.map(|bytes| decode(&bytes, path)).transpose()
}

/// A line that a crash or a full disk has torn is skipped.
pub fn read_lines<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let bytes = read_bytes(path)?.unwrap_or_default();
    let lines = bytes.split(|byte| *byte == b'\n').map(|line| decode(line, path));
    lines.filter(|line| !matches!(line, Err(Error::File { .. }))).collect()
}

/// A file that only grows, up to a limit; then it becomes the one older file, and starts again.
#[derive(Debug)]
pub struct Log {
    path: PathBuf,
    file: File,
    len: u64,
    limit: u64,
}

impl Log {
    pub fn open(path: PathBuf, limit: u64) -> Result<Self> {
        let file = private().open(&path).map_err(at(&path))?;
        let (mut log, mut last) = (Self { len: file.metadata()?.len(), path, file, limit }, [b'\n']);
        if log.len > 0 && log.file.read_exact_at(&mut last, log.len - 1).is_ok() && last != [b'\n'] {
            log.append(b"\n")?;
        }
        Ok(log)
    }

    /// The older file, then the current one.
    pub fn parts(path: &Path) -> [PathBuf; 2] {
        [path.with_added_extension("old"), path.into()]
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// What a failed write leaves behind is overwritten by the next.
    pub fn append(&mut self, bytes: &[u8]) -> Result {
        if self.len >= self.limit {
            fs::rename(&self.path, &Self::parts(&self.path)[0]).map_err(at(&self.path))?;
            *self = Self::open(self.path.clone(), self.limit)?;
        }
        self.file.write_all_at(bytes, self.len).map_err(at(&self.path))?;
        self.len += bytes.len() as u64;
        Ok(())
    }
}

/// Copies a file with its holes, sharing blocks where the file system can. The copy appears whole or not at all.
pub fn copy_sparse(from: &Path, to: &Path) -> Result {
    let (source, unfinished) = (File::open(from).map_err(at(from))?, to.with_added_extension("new"));
    let copy = || {
        let target = private().truncate(true).open(&unfinished)?;
        target.set_len(source.metadata()?.len())?;
        let mut end = 0;
        loop {
            let start = match lseek(&source, end, Whence::SeekData) {
                Err(Errno::ENXIO) => return fs::rename(&unfinished, to),
                start => start?,
            };
            end = lseek(&source, start, Whence::SeekHole)?;
            lseek(&source, start, Whence::SeekSet).and_then(|_| lseek(&target, start, Whence::SeekSet))?;
            io::copy(&mut io::Read::take(&source, (end - start) as u64), &mut &target)?;
        }
    };
    copy().inspect_err(|_| _ = fs::remove_file(&unfinished)).map_err(at(to))
}

/// A hidden folder in `parent` that is removed when it is dropped, or by a later [`sweep`] if its maker was killed.
#[derive(Debug)]
pub struct Staging {
    folder: tempfile::TempDir,
    _lock: File,
}

impl Staging {
    pub fn new(parent: &Path) -> Result<Self> {
        make_folder(parent)?;
        sweep(parent);
        let _no_sweep = lock(parent)?;
        let mode = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let folder =
            tempfile::Builder::new().prefix(".new").permissions(mode).tempdir_in(parent).map_err(at(parent))?;
        Ok(Self { _lock: lock(folder.path())?, folder })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Fails if a folder with anything in it has that name.
    pub fn publish(self, path: &Path) -> io::Result<()> {
        fs::rename(self.path(), path).map(|()| _ = self.folder.keep())
    }
}

pub fn lock(path: &Path) -> Result<File> {
    File::open(path).and_then(|file| file.lock().map(|()| file)).map_err(at(path))
}

pub fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
}

/// Removes the abandoned staging folders in `parent`.
pub fn sweep(parent: &Path) {
    let _no_new_ones = lock(parent);
    for (_, path) in entries(parent).filter(|(name, _)| name.starts_with(".new")) {
        if File::open(&path).is_ok_and(|folder| folder.try_lock().is_ok()) {
            let _ = fs::remove_dir_all(path);
        }
    }
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)?
}
