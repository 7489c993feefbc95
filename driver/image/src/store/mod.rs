//! The image store: `disks/<digest>` named by their layers, and one record in `names/` for each name.
//!
//! Each file appears by a rename, so a killed writer leaves nothing but a file in `tmp/`, which the next one removes.
//! Whoever uses a disk holds a hard link to it, so nothing here can take it away.

mod import;

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use berth_store::AtomicWrite;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::digest::Digest;
use crate::error::{Error, at};
use crate::oci::Config;
use crate::options::Options;
use crate::reference::Source;

const VERSION: u32 = 1;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub name: String,
    pub id: Digest,
    pub disk: Digest,
    pub size: u64,
    /// Seconds since the epoch.
    pub stored_at: u64,
    pub config: Config,
    /// The image's `/etc/passwd` and `/etc/group`, so that the host can tell a user's number before the boot.
    pub accounts: [String; 2],
}

#[derive(Debug, Clone)]
pub struct Image {
    pub record: Record,
    pub disk: PathBuf,
}

#[derive(Debug, Clone)]
pub struct Store {
    root: PathBuf,
    options: Options,
}

impl Store {
    pub fn new(root: PathBuf, options: Options) -> Self {
        Self { root, options }
    }

    fn record_path(&self, name: &str) -> PathBuf {
        self.root.join("names").join(Digest::of(name.as_bytes()).hex())
    }

    fn disk_path(&self, disk: &Digest) -> PathBuf {
        self.root.join("disks").join(disk.hex())
    }

    fn read(path: &Path) -> Result<Option<Record>, Error> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.map_err(at(path))?,
        };
        match serde_json::from_slice(&bytes) {
            Ok(Versioned { version: found }) if found > VERSION => Err(Error::Format { path: path.into(), found }),
            _ => serde_json::from_slice(&bytes).map(Some).map_err(|error| at(path)(error.into())),
        }
    }

    /// The stored image of that name.
    pub fn find(&self, source: &Source) -> Result<Option<Image>, Error> {
        let image = Self::read(&self.record_path(&source.to_string()))?
            .map(|record| Image { disk: self.disk_path(&record.disk), record });
        Ok(image.filter(|image| image.disk.exists()))
    }

    fn files(&self, folder: &str) -> impl Iterator<Item = PathBuf> {
        self.root.join(folder).read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
    }

    pub fn list(&self) -> Result<Vec<Record>, Error> {
        let mut records =
            self.files("names").filter_map(|path| Self::read(&path).transpose()).collect::<Result<Vec<_>, _>>()?;
        records.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(records)
    }

    fn in_use(&self, disk: &Digest) -> bool {
        self.disk_path(disk).metadata().is_ok_and(|file| file.nlink() > 1)
    }

    /// Removes a name, given as such or by the start of its id. Its disk goes with the last one.
    pub fn remove(&self, name: &str) -> Result<Vec<String>, Error> {
        let _lock = self.lock()?;
        let spelled = name.parse::<Source>().map_or(name.into(), |source| source.to_string());
        let id = name.trim_start_matches("sha256:");
        let (doomed, others): (Vec<_>, Vec<_>) = self
            .list()?
            .into_iter()
            .partition(|record| record.name == spelled || (id.len() >= 6 && record.id.hex().starts_with(id)));
        if doomed.is_empty() {
            return Err(Error::NotStored(name.into()));
        }
        if doomed
            .iter()
            .any(|record| self.in_use(&record.disk) && !others.iter().any(|other| other.disk == record.disk))
        {
            return Err(Error::InUse(name.into()));
        }
        self.discard(doomed)
    }

    /// Removes leftovers, and with `all` every image that no sandbox or snapshot uses. Returns the names removed.
    pub fn prune(&self, all: bool) -> Result<Vec<String>, Error> {
        let _lock = self.lock()?;
        self.discard(self.list()?.into_iter().filter(|record| all && !self.in_use(&record.disk)).collect())
    }

    /// The lock must be held.
    fn discard(&self, records: Vec<Record>) -> Result<Vec<String>, Error> {
        for path in records.iter().map(|record| self.record_path(&record.name)) {
            fs::remove_file(&path).map_err(at(&path))?;
        }
        let named: HashSet<_> = self.list()?.iter().map(|record| self.disk_path(&record.disk)).collect();
        let abandoned = self.files("tmp").filter(|path| File::open(path).is_ok_and(|file| file.try_lock().is_ok()));
        for path in self.files("disks").filter(|path| !named.contains(path)).chain(abandoned) {
            // Whoever made a temporary file may remove it first.
            if let Err(error) = fs::remove_file(&path) {
                tracing::warn!(%error, ?path, "left an unused file in the image store");
            }
        }
        Ok(records.into_iter().map(|record| record.name).collect())
    }

    /// Held while names and disks change, and never during an import.
    fn lock(&self) -> Result<File, Error> {
        for folder in ["names", "disks", "tmp"] {
            DirBuilder::new().recursive(true).mode(0o700).create(self.root.join(folder)).map_err(Error::Write)?;
        }
        File::open(&self.root).and_then(|root| root.lock().map(|()| root)).map_err(at(&self.root))
    }

    /// A file that counts as abandoned once this process has let go of it. The lock must be held.
    fn unfinished(&self) -> Result<NamedTempFile, Error> {
        NamedTempFile::new_in(self.root.join("tmp"))
            .and_then(|file| file.as_file().lock().map(|()| file))
            .map_err(Error::Write)
    }

    /// The lock must be held.
    fn name(&self, record: Record) -> Result<Image, Error> {
        let text = serde_json::to_vec_pretty(&record).map_err(|error| Error::Write(error.into()))?;
        let path = self.record_path(&record.name);
        AtomicWrite::to(&path).scratch(&self.root.join("tmp")).write(&text).map_err(Error::Write)?;
        Ok(Image { disk: self.disk_path(&record.disk), record })
    }
}
