//! An image's disk, which is one file or, after commits, several.
//!
//! A commit adds a file with what has changed, and the guest sees the files end to end as one EROFS disk. The newest
//! has the disk's name. Those below it are hard links beside it, `NAME.0` and up, so each disk stands by itself.
//!
//! EROFS wants its superblock at the start, and its root's inode near the first inodes. So the newest file begins with
//! two blocks that the guest sees in place of those.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use berth_model::{Result, at};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::files;

const BLOCK: u64 = 4096;
const MAGIC: [u8; 8] = *b"BERTHUP\n";

/// Leads the file of a commit. EROFS leaves that place free.
#[derive(Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct LayerHeader {
    magic: [u8; 8],
    files_below: U32,
    /// Where this file begins on the disk.
    first_block: U32,
    /// The block with the root's inode.
    root_block: U32,
}

impl LayerHeader {
    pub fn new(files_below: u32, first_block: u32, root_block: u32) -> Self {
        Self {
            magic: MAGIC,
            files_below: files_below.into(),
            first_block: first_block.into(),
            root_block: root_block.into(),
        }
    }

    fn of(file: &File) -> io::Result<Option<Self>> {
        let mut header = Self::new_zeroed();
        file.read_exact_at(header.as_mut_bytes(), 0)?;
        Ok((header.magic == MAGIC).then_some(header))
    }
}

/// A run of the disk's bytes.
#[derive(Debug)]
pub struct Extent {
    pub file: File,
    pub bytes: Range<u64>,
}

/// Its files, oldest first.
#[derive(Debug)]
pub struct ImageDisk(Vec<File>);

fn below(path: &Path, index: u32) -> PathBuf {
    path.with_added_extension(index.to_string())
}

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a file of its disk is damaged")
}

impl ImageDisk {
    pub fn open(path: &Path) -> io::Result<Self> {
        let top = File::open(path)?;
        let count = LayerHeader::of(&top)?.map_or(0, |header| header.files_below.get());
        let mut files = (0..count).map(|index| File::open(below(path, index))).collect::<io::Result<Vec<_>>>()?;
        files.push(top);
        Ok(Self(files))
    }

    pub fn file_count(&self) -> usize {
        self.0.len()
    }

    /// The disk as it was when it had only this many files.
    pub fn earlier(&self, file_count: usize) -> io::Result<Self> {
        self.0[..file_count].iter().map(File::try_clone).collect::<io::Result<_>>().map(Self)
    }

    /// In the order in which the guest sees them.
    pub fn into_extents(self) -> io::Result<Vec<Extent>> {
        let whole = |file: File| Ok(Extent { bytes: 0..file.metadata()?.len(), file });
        let mut extents = self.0.into_iter().map(whole).collect::<io::Result<Vec<_>>>()?;
        let [base, .., top] = &extents[..] else { return Ok(extents) };
        let header = LayerHeader::of(&top.file)?.ok_or_else(damaged)?;
        let size_below: u64 = extents[..extents.len() - 1].iter().map(|extent| extent.bytes.end).sum();
        let root = u64::from(header.root_block.get()) * BLOCK;
        if size_below != u64::from(header.first_block.get()) * BLOCK || !(BLOCK..base.bytes.end).contains(&root) {
            return Err(damaged());
        }
        let parts =
            [(top, 0..BLOCK), (base, BLOCK..root), (top, BLOCK..2 * BLOCK), (base, root + BLOCK..base.bytes.end)];
        let parts = parts.into_iter().filter(|(_, bytes)| !bytes.is_empty());
        let start = parts.map(|(of, bytes)| Ok(Extent { file: of.file.try_clone()?, bytes }));
        extents.splice(..1, start.collect::<io::Result<Vec<_>>>()?);
        Ok(extents)
    }

    /// The paths of its files, oldest first.
    pub fn paths(path: &Path) -> Vec<PathBuf> {
        (0..).map(|index| below(path, index)).take_while(|lower| lower.exists()).chain([path.into()]).collect()
    }

    /// Gives the disk at `from` a second name, in place of any that `to` has.
    pub fn link(from: &Path, to: &Path) -> Result {
        let mut files = Self::paths(from);
        files.pop();
        Self::link_below(&files, to)?;
        files::remove(to)?;
        fs::hard_link(from, to).map_err(at(from))
    }

    /// Makes `files` those below the one that is to be at `top`.
    pub fn link_below(files: &[PathBuf], top: &Path) -> Result {
        for (index, file) in (0..).zip(files) {
            files::remove(&below(top, index))?;
            fs::hard_link(file, below(top, index)).map_err(at(file))?;
        }
        Ok(())
    }
}
