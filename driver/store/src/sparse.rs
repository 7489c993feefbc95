//! Copies a disk without filling its holes.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use berth_model::{Result, at};
use nix::errno::Errno;
use nix::unistd::{Whence, lseek};
use tempfile::{NamedTempFile, TempPath};

use crate::atomic::AtomicWrite;
use crate::files;

/// Shares blocks where the file system can. The copy appears whole or not at all, and is not synced.
pub fn copy_sparse(from: &Path, to: &Path) -> Result {
    let source = File::open(from).map_err(at(from))?;
    // A fixed name, so that the next try replaces what a killed one has left.
    let unfinished = to.with_added_extension("new");
    let file = files::private().truncate(true).open(&unfinished).map_err(at(to))?;
    let copy = NamedTempFile::from_parts(file, TempPath::try_from_path(unfinished).map_err(at(to))?);
    copy_extents(&source, copy.as_file()).map_err(at(to))?;
    AtomicWrite::to(to).synced(false).publish(copy).map_err(at(to))
}

fn copy_extents(source: &File, mut target: &File) -> io::Result<()> {
    target.set_len(source.metadata()?.len())?;
    let mut end = 0;
    loop {
        let start = match lseek(source, end, Whence::SeekData) {
            Err(Errno::ENXIO) => return Ok(()),
            start => start?,
        };
        end = lseek(source, start, Whence::SeekHole)?;
        lseek(source, start, Whence::SeekSet)?;
        lseek(target, start, Whence::SeekSet)?;
        io::copy(&mut source.take((end - start) as u64), &mut target)?;
    }
}
