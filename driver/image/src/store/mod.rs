//! The image store: `disks/<digest>` named by their layers, and one record in `names/` for each name.
//!
//! Each file appears by a rename, and a disk has no name until it is whole, so a killed writer leaves nothing.
//! Whoever uses a disk holds a hard link to it, so nothing here can take it away.

mod commit;
mod folder;
mod import;
mod publish;

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use berth_store::{AtomicWrite, Home, ImageDisk, files};
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::configuration::{Config, Configuration};
use crate::digest::Digest;
use crate::erofs::Reader;
use crate::error::{Error, at};

use crate::options::Options;
use crate::reference::{Reference, Source};
use crate::registry::Mirror;

const PLAIN: u32 = 1;
/// The record of a disk that is in several files, which an older berth would take for damaged and remove.
const LAYERED: u32 = 2;
/// An id may be cut to this many digits.
const SHORTEST_ID: usize = 6;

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

/// The image that a sandbox was made from.
#[derive(Debug, Clone, Copy)]
pub struct Base<'a> {
    pub disk: &'a Path,
    /// What names that disk.
    pub digest: &'a str,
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
    mirrors: Vec<Mirror>,
}

/// A record with what has been added since [`Record`] was released.
#[derive(Serialize, Deserialize)]
struct RecordFile {
    #[serde(flatten)]
    record: Record,
    /// Its name is a registry's, and not one that came with a file.
    #[serde(default)]
    pulled: bool,
    /// See [`Configuration::other`].
    #[serde(default)]
    other_config: serde_json::Map<String, serde_json::Value>,
}

impl RecordFile {
    /// It lacks what only the disk can tell.
    fn new(name: String, id: Digest, disk: Digest, Configuration { config, other }: Configuration) -> Self {
        let stored_at = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let record =
            Record { version: PLAIN, name, id, disk, size: 0, stored_at, config, accounts: Default::default() };
        Self { record, pulled: false, other_config: other }
    }

    fn configuration(&self) -> Configuration {
        Configuration { config: self.record.config.clone(), other: self.other_config.clone() }
    }
}

fn has_id(record: &Record, id: &str) -> bool {
    let digits = id.trim_start_matches("sha256:");
    digits.len() >= SHORTEST_ID && record.id.hex().starts_with(digits)
}

/// A name as the store spells it.
fn spelled(name: &str) -> String {
    name.parse::<Source>().map_or(name.into(), |source| source.to_string())
}

/// What a file under `names` holds.
enum Stored {
    Record(Box<RecordFile>),
    Damaged,
    Nothing,
}

/// Whether an image's disk is there, and not emptied or cut short.
pub fn disk_is_whole(path: &Path) -> Result<bool, Error> {
    use io::ErrorKind::{InvalidData, IsADirectory, NotFound, UnexpectedEof};
    match Reader::open(path) {
        Err(error) if matches!(error.kind(), NotFound | InvalidData | UnexpectedEof | IsADirectory) => Ok(false),
        disk => disk.map(|_| true).map_err(at(path)),
    }
}

impl Store {
    pub fn new(root: PathBuf, options: Options) -> Self {
        Self { root, options, mirrors: Vec::new() }
    }

    /// They are asked in order, before the registry itself.
    pub fn with_mirrors(self, mirrors: Vec<Mirror>) -> Self {
        Self { mirrors, ..self }
    }

    fn record_path(&self, name: &str) -> PathBuf {
        self.root.join("names").join(Digest::of(name.as_bytes()).hex())
    }

    #[doc(hidden)]
    pub fn disk_path(&self, disk: &Digest) -> PathBuf {
        self.root.join("disks").join(disk.hex())
    }

    fn read(path: &Path) -> Result<Stored, Error> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Stored::Nothing),
            Err(error) if error.kind() == io::ErrorKind::IsADirectory => return Ok(Stored::Damaged),
            bytes => bytes.map_err(at(path))?,
        };
        match serde_json::from_slice(&bytes) {
            Ok(Versioned { version: found }) if found > LAYERED => Err(Error::Format { path: path.into(), found }),
            _ => Ok(serde_json::from_slice(&bytes).map_or(Stored::Damaged, Stored::Record)),
        }
    }

    /// The stored image of that name. One that is damaged counts as none, so that it is fetched again.
    pub fn find(&self, source: &Source) -> Result<Option<Image>, Error> {
        match Self::read(&self.record_path(&source.to_string()))? {
            Stored::Nothing => {
                return match source {
                    Source::Named(Reference { repository, tag, .. }) if repository == "library/sha256" => {
                        self.lookup(tag).map(|file| Some(self.image(file.record)))
                    }
                    _ => Ok(None),
                };
            }
            Stored::Record(file) if disk_is_whole(&self.disk_path(&file.record.disk))? => {
                return Ok(Some(self.image(file.record)));
            }
            Stored::Record(_) | Stored::Damaged => warn!("the stored image {source} is damaged"),
        }
        Ok(None)
    }

    fn image(&self, record: Record) -> Image {
        Image { disk: self.disk_path(&record.disk), record }
    }

    /// By its name, or by the start of its id.
    fn lookup(&self, name: &str) -> Result<RecordFile, Error> {
        if let Stored::Record(file) = Self::read(&self.record_path(&spelled(name)))? {
            return Ok(*file);
        }
        match self.records()?.into_iter().find(|record| has_id(record, name)) {
            Some(record) if record.name != name => self.lookup(&record.name),
            _ => Err(Error::NotStored(name.into())),
        }
    }

    /// The whole configuration of an image. One that is no longer stored has only what its record says.
    pub fn configuration(&self, record: &Record) -> Result<Configuration, Error> {
        let other = match Self::read(&self.record_path(&record.name))? {
            Stored::Record(file) if file.record.id == record.id => file.other_config,
            _ => serde_json::Map::new(),
        };
        Ok(Configuration { config: record.config.clone(), other })
    }

    /// Gives a stored image, known by its name or the start of its id, one more name.
    pub fn tag(&self, name: &str, new_name: &Reference) -> Result<Image, Error> {
        let _lock = self.lock()?;
        let file = self.lookup(name)?;
        self.name(RecordFile { record: Record { name: new_name.to_string(), ..file.record }, pulled: false, ..file })
    }

    fn scratch(&self) -> Result<PathBuf, Error> {
        self.lock().map(|_| self.root.join("tmp"))
    }

    fn was_pulled(&self, name: &str) -> Result<bool, Error> {
        Ok(matches!(Self::read(&self.record_path(name))?, Stored::Record(file) if file.pulled))
    }

    fn files(&self, folder: &str) -> Result<Vec<PathBuf>, Error> {
        let folder = self.root.join(folder);
        match folder.read_dir() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            entries => {
                entries.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()).map_err(at(&folder))
            }
        }
    }

    /// A damaged record is left out, with a warning.
    pub fn list(&self) -> Result<Vec<Record>, Error> {
        let (records, damaged) = self.read_all()?;
        for path in damaged {
            warn!("{} is damaged; pull that image again, or run `berth prune`", path.display());
        }
        Ok(records)
    }

    /// The records by name, and the files that are damaged.
    fn read_all(&self) -> Result<(Vec<Record>, Vec<PathBuf>), Error> {
        let mut records = Vec::new();
        let mut damaged = Vec::new();
        for path in self.files("names")? {
            match Self::read(&path)? {
                Stored::Record(file) => records.push(file.record),
                Stored::Damaged => damaged.push(path),
                Stored::Nothing => {}
            }
        }
        records.sort_by(|a, b| a.name.cmp(&b.name));
        Ok((records, damaged))
    }

    fn records(&self) -> Result<Vec<Record>, Error> {
        Ok(self.read_all()?.0)
    }

    /// Whether a sandbox or a snapshot was made from the disk. A link to it below a later commit does not count.
    pub fn in_use(&self, disk: &Digest) -> bool {
        let Some(file) = self.disk_path(disk).metadata().ok().filter(|file| file.nlink() > 1) else { return false };
        // A link that cannot be seen counts as a use.
        let mut others = self.files("disks").unwrap_or_default();
        others.extend(Home::new(self.root.with_file_name("")).lower_image_files().unwrap_or_default());
        let is_link = |path: &&PathBuf| path.metadata().is_ok_and(|other| other.ino() == file.ino());
        file.nlink() > others.iter().filter(is_link).count() as u64
    }

    /// Removes a name, given as such or by the start of its id. Its disk goes with the last one.
    pub fn remove(&self, name: &str) -> Result<Vec<String>, Error> {
        let _lock = self.lock()?;
        let spelled = spelled(name);
        if matches!(Self::read(&self.record_path(&spelled))?, Stored::Damaged) {
            remove_damaged(&self.record_path(&spelled))?;
            return self.discard(Vec::new()).map(|_| vec![spelled]);
        }
        let (doomed, others): (Vec<_>, Vec<_>) =
            self.records()?.into_iter().partition(|record| record.name == spelled || has_id(record, name));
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

    /// Removes leftovers and damaged records, and with `all` every image that no sandbox or snapshot uses. Returns the
    /// names removed.
    pub fn prune(&self, all: bool) -> Result<Vec<String>, Error> {
        let _lock = self.lock()?;
        let (records, damaged) = self.read_all()?;
        damaged.iter().try_for_each(|path| remove_damaged(path))?;
        self.discard(records.into_iter().filter(|record| all && !self.in_use(&record.disk)).collect())
    }

    /// The lock must be held.
    fn discard(&self, records: Vec<Record>) -> Result<Vec<String>, Error> {
        for path in records.iter().map(|record| self.record_path(&record.name)) {
            fs::remove_file(&path).map_err(at(&path))?;
        }
        let named: HashSet<_> = self.records()?.iter().map(|record| self.disk_path(&record.disk)).collect();
        let abandoned =
            self.files("tmp")?.into_iter().filter(|path| File::open(path).is_ok_and(|file| file.try_lock().is_ok()));
        for path in
            self.files("disks")?.into_iter().filter(|path| !named.contains(&path.with_extension(""))).chain(abandoned)
        {
            // Whoever made a temporary file may remove it first.
            if let Err(error) = files::remove(&path) {
                warn!(%error, "left an unused file in the image store");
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

    /// The lock must be held.
    fn name(&self, mut file: RecordFile) -> Result<Image, Error> {
        file.record.version =
            if ImageDisk::paths(&self.disk_path(&file.record.disk)).len() > 1 { LAYERED } else { PLAIN };
        let text = serde_json::to_vec_pretty(&file).map_err(|error| Error::Write(error.into()))?;
        let record = file.record;
        let path = self.record_path(&record.name);
        AtomicWrite::to(&path).scratch(&self.root.join("tmp")).write(&text).map_err(Error::Write)?;
        Ok(self.image(record))
    }
}

fn remove_damaged(path: &Path) -> Result<(), Error> {
    if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }.map_err(at(path))
}
