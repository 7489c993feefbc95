//! Writes a disk: file contents as they arrive, then folders, inodes and the superblock. The same layers must always give
//! the same bytes, because a boot template knows its disk only by their digests.
//!
//! On top of another disk it writes only the inodes that have changed, and the folders above them. See
//! [`berth_store::ImageDisk`].

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use berth_store::LayerHeader;
use zerocopy::IntoBytes;
use zerocopy::little_endian::{U16, U64};

use super::format::*;
use super::layout::{Layout, ROOT_NUMBER, inode_len};
use super::read::Reader;
use crate::tree::{Content, Node, ROOT, Tree};

const BUFFER: usize = 1 << 20;

pub struct Writer<'f> {
    file: &'f File,
    /// The disk that this file goes on top of.
    base: Option<Reader>,
    /// Where `buffer` goes.
    flushed: u64,
    buffer: Vec<u8>,
}

impl<'f> Writer<'f> {
    pub fn new(file: &'f File, base: Option<Reader>) -> Self {
        let flushed = if base.is_some() { 2 * BLOCK } else { BLOCK } as u64;
        Self { file, base, flushed, buffer: Vec::with_capacity(2 * BUFFER) }
    }

    /// Where this file begins on the disk.
    fn first_block(&self) -> u32 {
        self.base.as_ref().map_or(0, Reader::blocks)
    }

    /// Moves on to the start of a block, and returns its number.
    pub fn next_block(&mut self) -> io::Result<u32> {
        self.buffer.resize(self.buffer.len().next_multiple_of(BLOCK), 0);
        u32::try_from(u64::from(self.first_block()) + (self.flushed + self.buffer.len() as u64) / BLOCK as u64)
            .map_err(|_| io::ErrorKind::FileTooLarge.into())
    }

    /// Writes zeros, in a time that does not depend on how many.
    pub fn skip(&mut self, count: u64) -> io::Result<()> {
        let padding = (self.buffer.len().next_multiple_of(BLOCK) - self.buffer.len()).min(count as usize);
        self.write(&[0; BLOCK][..padding])?;
        let rest = count - padding as u64;
        if rest >= BLOCK as u64 {
            self.flush()?;
            self.flushed += rest - rest % BLOCK as u64;
        }
        self.write(&[0; BLOCK][..rest as usize % BLOCK])
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() >= BUFFER { self.flush() } else { Ok(()) }
    }

    /// Writes out the whole blocks, and leaves those of zeros as holes.
    pub fn flush(&mut self) -> io::Result<()> {
        let used: Vec<bool> = self.buffer.chunks_exact(BLOCK).map(|block| block != [0; BLOCK]).collect();
        let mut done = 0;
        for run in used.chunk_by(PartialEq::eq) {
            if run[0] {
                self.file.write_all_at(&self.buffer[done..done + run.len() * BLOCK], self.flushed + done as u64)?;
            }
            done += run.len() * BLOCK;
        }
        // Starting the write-back now shortens the final sync.
        // SAFETY: the call takes no pointer.
        unsafe {
            libc::sync_file_range(
                std::os::fd::AsRawFd::as_raw_fd(self.file),
                self.flushed as i64,
                done as i64,
                libc::SYNC_FILE_RANGE_WRITE,
            )
        };
        self.buffer.drain(..done);
        self.flushed += done as u64;
        Ok(())
    }

    /// A small file's contents.
    pub fn read_back(&mut self, block: u32, size: usize) -> io::Result<Vec<u8>> {
        if let Some(base) = self.base.as_ref().filter(|base| block < base.blocks()) {
            return base.bytes(block, size as u64);
        }
        self.next_block()?;
        self.flush()?;
        self.file.set_len(self.flushed)?;
        let mut bytes = vec![0; size];
        self.file.read_exact_at(&mut bytes, self.offset_of(block)).map(|()| bytes)
    }

    fn offset_of(&self, block: u32) -> u64 {
        u64::from(block - self.first_block()) * BLOCK as u64
    }

    pub fn finish(mut self, tree: &Tree, uuid: [u8; 16]) -> io::Result<()> {
        let mut layout = Layout::of(tree);
        // Numbers count from the base's first inodes. So on a base, the folders need to know where the new ones will be.
        let origin = self.base.as_ref().map(|base| base.superblock.meta_blkaddr.get());
        let start = self.next_block()?;
        let first_slot = origin.map_or(0, |origin| u64::from(start - origin) * (BLOCK / SLOT) as u64);
        let table_len = (layout.number_from(tree, first_slot + ROOT_NUMBER) - first_slot) * SLOT as u64;
        if origin.is_some() {
            self.skip(table_len)?;
        }
        let write = |&(node, parent): &(usize, usize)| self.write_contents(tree, &layout, node, parent);
        let places = layout.written.iter().map(write).collect::<io::Result<Vec<_>>>()?;
        let table = if origin.is_some() { start } else { self.next_block()? };
        if origin.is_none() {
            self.skip(table_len)?;
        }
        self.write_inodes(tree, &layout, table, places)?;

        let blocks = self.next_block()?;
        self.flush()?;
        let superblock = Superblock {
            magic: MAGIC.into(),
            blkszbits: BLOCK.ilog2() as u8,
            root_nid: U16::new(ROOT_NUMBER as u16),
            inos: U64::new(layout.node_count as u64),
            blocks: blocks.into(),
            meta_blkaddr: origin.unwrap_or(table).into(),
            uuid,
            ..Superblock::default()
        };
        self.file.write_all_at(superblock.as_bytes(), SUPERBLOCK_OFFSET)?;
        self.file.set_len(self.flushed)
    }

    /// Fills in the room that has been left at `block`. `places` has each node's first block and its size.
    fn write_inodes(&self, tree: &Tree, layout: &Layout, block: u32, places: Vec<(u32, u64)>) -> io::Result<()> {
        let mut file = self.file;
        file.seek(SeekFrom::Start(self.offset_of(block) + INODE as u64))?;
        let mut table = BufWriter::with_capacity(BUFFER, file);
        for (serial, (&(node, _), (place, size))) in (1_u32..).zip(layout.written.iter().zip(places)) {
            let fixed = Inode { ino: serial.into(), ..inode(&tree.nodes[node], place, size, layout.links[node]) };
            if node == ROOT {
                self.cover_base(&fixed)?;
            }
            let mut whole = fixed.as_bytes().to_vec();
            whole.resize(INODE + XATTR_HEADER, 0);
            whole.extend(&tree.nodes[node].meta.xattrs);
            whole.resize(inode_len(&tree.nodes[node]), 0);
            table.write_all(&whole)?;
        }
        table.flush()
    }

    /// Writes the header, and the block that the guest sees in place of the one with the base's root.
    fn cover_base(&self, root: &Inode) -> io::Result<()> {
        let Some(base) = &self.base else { return Ok(()) };
        let root_block = base.superblock.meta_blkaddr.get();
        let mut block = base.bytes(root_block, BLOCK as u64)?;
        // The attributes that follow it are the base's, and have no room to change.
        let xattr_icount = base.root()?.xattr_icount;
        block[INODE..2 * INODE].copy_from_slice(Inode { xattr_icount, ..*root }.as_bytes());
        self.file.write_all_at(&block, BLOCK as u64)?;
        self.file.write_all_at(LayerHeader::new(base.file_count as u32, base.blocks(), root_block).as_bytes(), 0)
    }

    /// Writes what a link or a folder holds. Returns the node's first block, and its size.
    fn write_contents(&mut self, tree: &Tree, layout: &Layout, node: usize, parent: usize) -> io::Result<(u32, u64)> {
        Ok(match &tree.nodes[node].content {
            Content::File { block, size } => (*block, *size),
            Content::Special(device) => (*device, 0),
            Content::Symlink(target) => (self.next_block()?, self.write(target).map(|()| target.len() as u64)?),
            Content::Folder(entries) => {
                let entries = entries.iter().map(|(name, entry)| (&**name, entry.node));
                let mut entries: Vec<_> = entries.chain([(&b"."[..], node), (b"..", parent)]).collect();
                entries.sort();
                let describe = |node: usize| (layout.numbers[node], tree.nodes[node].meta.mode);
                (self.next_block()?, self.write_folder(&entries, describe)?)
            }
        })
    }

    /// Each block holds its entries' records and then their names. Returns the folder's size.
    fn write_folder(
        &mut self,
        mut entries: &[(&[u8], usize)],
        describe: impl Fn(usize) -> (u64, u32),
    ) -> io::Result<u64> {
        let mut size = 0_u64;
        while !entries.is_empty() {
            let mut used = 0;
            let fitting = entries.iter().take_while(|(name, _)| {
                used += DIRENT + name.len();
                used <= BLOCK
            });
            let (these, rest) = entries.split_at(fitting.count());
            let (mut records, mut names) = (Vec::new(), Vec::new());
            for (name, node) in these {
                let (number, mode) = describe(*node);
                let position = FILE_TYPES.iter().position(|kind| *kind == mode & libc::S_IFMT);
                let record = Dirent {
                    nid: number.into(),
                    nameoff: U16::new((these.len() * DIRENT + names.len()) as u16),
                    file_type: position.map_or(0, |index| index as u8 + 1),
                    reserved: 0,
                };
                records.extend(record.as_bytes());
                names.extend(*name);
            }
            records.append(&mut names);
            self.next_block()?;
            self.write(&records)?;
            (size, entries) = (size.next_multiple_of(BLOCK as u64) + records.len() as u64, rest);
        }
        Ok(size)
    }
}

fn inode(Node { meta, .. }: &Node, place: u32, size: u64, links: u32) -> Inode {
    let xattr_count = if meta.xattrs.is_empty() { 0 } else { meta.xattrs.len() / 4 + 1 };
    Inode {
        format: EXTENDED_AND_PLAIN.into(),
        xattr_icount: U16::new(xattr_count as u16),
        mode: U16::new(meta.mode as u16),
        size: size.into(),
        raw_blkaddr: place.into(),
        uid: meta.uid.into(),
        gid: meta.gid.into(),
        mtime: U64::new(meta.mtime as u64),
        mtime_nsec: meta.mtime_nanos.into(),
        nlink: links.into(),
        ..Inode::default()
    }
}
