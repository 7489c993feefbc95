//! Finds the changes by comparing the root with the image.
//!
//! Overlay's upper folder is no list of them: a renamed folder is there without its contents, and a file that was
//! written through one of its names is missing under the others. So it only tells where nothing needs comparing.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use berth_runtime::layer::Attributes;

use super::views::{Views, look};

/// Overlay keeps the number of a file's layer in the bits above these.
const INODE_BITS: u64 = (1 << 48) - 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Added,
    Changed,
    Deleted,
}

#[derive(Debug)]
pub struct Change {
    pub kind: Kind,
    /// From the root, with no leading slash.
    pub path: PathBuf,
}

/// What a folder of the root is compared with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Scope {
    /// The image has no folder there.
    New,
    /// Every name is compared.
    Whole,
    /// It is the image's folder, so only the names that the upper one has can differ.
    Upper,
}

pub struct Finder<'a> {
    views: &'a Views,
    left_out: &'a [PathBuf],
    /// Inodes all of whose names count as changed.
    linked: HashSet<u64>,
    /// Whether each file with several names is as in the image.
    compared: HashMap<u64, bool>,
    /// A folder comes before what is in it.
    changes: Vec<Change>,
}

/// Prints each change as a letter, a path and a zero byte.
pub fn list(views: &Views, left_out: &[PathBuf], mut output: impl Write) -> Result<()> {
    for Change { kind, path } in Finder::new(views, left_out, HashSet::new()).find()? {
        let letter = match kind {
            Kind::Added => b"A",
            Kind::Changed => b"C",
            Kind::Deleted => b"D",
        };
        output.write_all(&[letter, &b"/"[..], path.as_os_str().as_bytes(), b"\0"].concat())?;
    }
    Ok(output.flush()?)
}

impl<'a> Finder<'a> {
    pub fn new(views: &'a Views, left_out: &'a [PathBuf], linked: HashSet<u64>) -> Self {
        Self { views, left_out, linked, compared: HashMap::new(), changes: Vec::new() }
    }

    pub fn find(mut self) -> Result<Vec<Change>> {
        let has_other_names = !self.linked.is_empty() || self.has_indexed_files()?;
        self.walk(Path::new(""), if has_other_names { Scope::Whole } else { Scope::Upper })?;
        Ok(self.changes)
    }

    /// The index also holds overlay's temporary files, whose names begin with `#`.
    fn has_indexed_files(&self) -> io::Result<bool> {
        Ok(names(&self.views.index)?.iter().any(|name| !name.as_bytes().starts_with(b"#")))
    }

    fn push(&mut self, kind: Kind, path: &Path) {
        self.changes.push(Change { kind, path: path.into() });
    }

    fn walk(&mut self, folder: &Path, scope: Scope) -> Result<()> {
        let views = match scope {
            Scope::New => vec![&self.views.merged],
            Scope::Whole => vec![&self.views.merged, &self.views.image],
            Scope::Upper => vec![&self.views.upper],
        };
        let mut all = BTreeSet::new();
        for view in views {
            all.extend(names(&view.join(folder)).with_context(|| format!("listing /{}", folder.display()))?);
        }
        for path in all.into_iter().map(|name| folder.join(name)) {
            if self.left_out.contains(&path) {
                continue;
            }
            if let Some(inner) = self.compare(&path, scope).with_context(|| format!("reading /{}", path.display()))? {
                self.enter(&path, inner)?;
            }
        }
        Ok(())
    }

    /// Notes any change at `path`, unless that is a folder. Then it returns the scope to enter it with.
    fn compare(&mut self, path: &Path, scope: Scope) -> io::Result<Option<Scope>> {
        let before = if scope == Scope::New { None } else { look(&self.views.image.join(path))? };
        // No layer can hold a socket.
        let now = look(&self.views.merged.join(path))?.filter(|now| !now.file_type().is_socket());
        match (before, now) {
            (None, None) => {}
            (Some(_), None) => self.push(Kind::Deleted, path),
            (Some(before), Some(now)) if before.is_dir() && now.is_dir() => {
                let follows_image = scope == Scope::Upper && !is_displaced(&self.views.upper.join(path))?;
                return Ok(Some(if follows_image { Scope::Upper } else { Scope::Whole }));
            }
            (None, Some(now)) if now.is_dir() => {
                self.push(Kind::Added, path);
                return Ok(Some(Scope::New));
            }
            (Some(_), Some(now)) if now.is_dir() => {
                self.push(Kind::Changed, path);
                return Ok(Some(Scope::New));
            }
            (None, Some(_)) => self.push(Kind::Added, path),
            (Some(before), Some(now)) => {
                if !self.is_same_file(path, &before, &now)? {
                    self.push(Kind::Changed, path);
                }
            }
        }
        Ok(None)
    }

    /// A folder of the image counts as changed if anything in it has. One that berth has made on the way to what is
    /// left out counts only then.
    fn enter(&mut self, folder: &Path, scope: Scope) -> Result<()> {
        if scope != Scope::New {
            self.push(Kind::Changed, folder);
        }
        let count = self.changes.len();
        self.walk(folder, scope)?;
        if self.changes.len() > count {
            return Ok(());
        }
        let counts = match scope {
            Scope::New => !self.left_out.iter().any(|path| path.starts_with(folder)),
            Scope::Whole | Scope::Upper => self.folder_differs(folder)?,
        };
        if !counts {
            self.changes.pop();
        }
        Ok(())
    }

    /// Its time says only that something in it was made or removed.
    fn folder_differs(&self, folder: &Path) -> io::Result<bool> {
        let of = |view: &Path| {
            let path = view.join(folder);
            io::Result::Ok(Attributes {
                mtime: 0,
                mtime_nanos: 0,
                ..Attributes::read(&path, &path.symlink_metadata()?)?
            })
        };
        Ok(of(&self.views.image)? != of(&self.views.merged)?)
    }

    fn is_same_file(&mut self, path: &Path, before: &Metadata, now: &Metadata) -> io::Result<bool> {
        if before.ino() != now.ino() & INODE_BITS || self.linked.contains(&now.ino()) {
            return Ok(false);
        }
        // Any change gives it a copy on the sandbox's disk, and so a new time of change.
        if (before.ctime(), before.ctime_nsec()) == (now.ctime(), now.ctime_nsec()) {
            return Ok(true);
        }
        // So does the mere removal of another of its names.
        if before.nlink() == 1 || !before.is_file() || !now.is_file() || before.len() != now.len() {
            return Ok(false);
        }
        if let Some(same) = self.compared.get(&now.ino()) {
            return Ok(*same);
        }
        let (old, new) = (self.views.image.join(path), self.views.merged.join(path));
        let same = Attributes::read(&old, before)? == Attributes::read(&new, now)? && have_same_contents(&old, &new)?;
        self.compared.insert(now.ino(), same);
        Ok(same)
    }
}

fn names(folder: &Path) -> io::Result<Vec<OsString>> {
    folder.read_dir()?.map(|entry| Ok(entry?.file_name())).collect()
}

/// Whether an upper folder was renamed, or made in place of a deleted one.
fn is_displaced(upper: &Path) -> io::Result<bool> {
    Ok(xattr::list(upper)?.any(|name| name == "trusted.overlay.redirect" || name == "trusted.overlay.opaque"))
}

/// The two have one length.
fn have_same_contents(one: &Path, other: &Path) -> io::Result<bool> {
    let (mut one, mut other) = (BufReader::new(File::open(one)?), BufReader::new(File::open(other)?));
    loop {
        let (left, right) = (one.fill_buf()?, other.fill_buf()?);
        let len = left.len().min(right.len());
        if len == 0 || left[..len] != right[..len] {
            return Ok(len == 0);
        }
        one.consume(len);
        other.consume(len);
    }
}
