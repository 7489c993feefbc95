//! Writes the changes as a layer.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use berth_runtime::layer::{Attributes, Kind, LayerWriter, WHITEOUT};
use nix::errno::Errno;
use nix::sys::stat::{major, minor};
use nix::unistd::{Whence, lseek};

use super::changes::{self, Change, Finder};
use super::views::Views;

/// The map of a file with more has no room in a layer, so that is written with its zeros.
const MAX_RUNS: usize = 400_000;

pub fn export(views: &Views, left_out: &[PathBuf], output: impl Write) -> Result<()> {
    let mut changes = Finder::new(views, left_out, HashSet::new()).find()?;
    // A layer stands by itself, so it needs every name of a file that it has one of.
    let partly_named = partly_named(views, &changes)?;
    if !partly_named.is_empty() {
        changes = Finder::new(views, left_out, partly_named).find()?;
    }
    let mut exporter = Exporter { views, layer: LayerWriter::new(output), first_names: HashMap::new() };
    for Change { kind, path } in &changes {
        let written = match kind {
            changes::Kind::Deleted => exporter.layer.delete(path.as_os_str().as_bytes()).map_err(Into::into),
            changes::Kind::Added | changes::Kind::Changed => exporter.add(path),
        };
        written.with_context(|| format!("/{}", path.display()))?;
    }
    Ok(exporter.layer.finish().map(drop)?)
}

/// The inodes that have more names than are among the changes.
fn partly_named(views: &Views, changes: &[Change]) -> io::Result<HashSet<u64>> {
    let mut unseen = HashMap::new();
    for change in changes.iter().filter(|change| change.kind != changes::Kind::Deleted) {
        let found = views.merged.join(&change.path).symlink_metadata()?;
        if has_several_names(&found) {
            let names = unseen.entry(found.ino()).or_insert(found.nlink());
            *names = names.saturating_sub(1);
        }
    }
    Ok(unseen.into_iter().filter(|(_, names)| *names > 0).map(|(inode, _)| inode).collect())
}

fn has_several_names(found: &Metadata) -> bool {
    !found.is_dir() && found.nlink() > 1
}

struct Exporter<'a, W> {
    views: &'a Views,
    layer: LayerWriter<W>,
    /// By inode.
    first_names: HashMap<u64, &'a [u8]>,
}

impl<'a, W: Write> Exporter<'a, W> {
    fn add(&mut self, path: &'a Path) -> Result<()> {
        if path.file_name().is_some_and(|name| name.as_bytes().starts_with(WHITEOUT)) {
            bail!("in an image such a name means a deletion; rename it or remove it");
        }
        let name = path.as_os_str().as_bytes();
        let source = self.views.merged.join(path);
        let found = source.symlink_metadata()?;
        let attributes = Attributes::read(&source, &found)?;
        if has_several_names(&found) {
            match self.first_names.entry(found.ino()) {
                Entry::Occupied(first) => return Ok(self.layer.add(name, &attributes, Kind::HardLink(first.get()))?),
                Entry::Vacant(place) => drop(place.insert(name)),
            }
        }

        let (major, minor) = (major(found.rdev()) as u32, minor(found.rdev()) as u32);
        let target;
        let kind = match found.file_type() {
            kind if kind.is_file() => return Ok(self.add_file(name, &attributes, &source, &found)?),
            kind if kind.is_dir() => Kind::Folder,
            kind if kind.is_char_device() => Kind::CharDevice { major, minor },
            kind if kind.is_block_device() => Kind::BlockDevice { major, minor },
            kind if kind.is_fifo() => Kind::Fifo,
            _ => {
                target = fs::read_link(&source)?;
                Kind::Symlink(target.as_os_str().as_bytes())
            }
        };
        Ok(self.layer.add(name, &attributes, kind)?)
    }

    fn add_file(&mut self, name: &[u8], attributes: &Attributes, source: &Path, found: &Metadata) -> io::Result<()> {
        let file = File::open(source)?;
        if found.blocks() * 512 < found.len() {
            let runs = data_runs(&file)?;
            if runs.len() <= MAX_RUNS {
                return self.layer.add_sparse_file(name, attributes, &file, &runs);
            }
            lseek(&file, 0, Whence::SeekSet)?;
        }
        self.layer.add_file(name, attributes, found.len(), file)
    }
}

/// What lies between a file's holes.
fn data_runs(file: &File) -> nix::Result<Vec<Range<u64>>> {
    let mut runs = Vec::new();
    let mut end = 0;
    loop {
        let start = match lseek(file, end, Whence::SeekData) {
            Err(Errno::ENXIO) => return Ok(runs),
            start => start?,
        };
        end = lseek(file, start, Whence::SeekHole)?;
        runs.push(start as u64..end as u64);
    }
}
