//! Reads a disk that berth itself has written. No guest can write to one, but it may be damaged.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use berth_store::{Extent, ImageDisk};
use zerocopy::{FromBytes, IntoBytes};

use super::format::*;
use crate::error::MAX_ENTRIES;
use crate::tree::{Content, Meta, Name, Node, ROOT, Stored, Tree};

pub struct Reader {
    extents: Vec<Extent>,
    pub(super) superblock: Superblock,
    pub file_count: usize,
}

fn damaged() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "the image's disk is damaged; fetch the image again")
}

impl Reader {
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::new(ImageDisk::open(path)?)
    }

    /// It fails unless the disk has its superblock and every block that this counts. Its contents have no checksum.
    pub fn new(disk: ImageDisk) -> io::Result<Self> {
        let file_count = disk.file_count();
        let mut reader = Self { extents: disk.into_extents()?, superblock: Superblock::default(), file_count };
        reader.superblock = reader.value(SUPERBLOCK_OFFSET)?;
        let size: u64 = reader.extents.iter().map(|extent| extent.bytes.end - extent.bytes.start).sum();
        let is_whole = reader.superblock.magic == MAGIC && u64::from(reader.blocks()) * BLOCK as u64 <= size;
        if is_whole { Ok(reader) } else { Err(damaged()) }
    }

    pub fn blocks(&self) -> u32 {
        self.superblock.blocks.get()
    }

    /// The disk from this block on.
    pub fn at_block(&self, block: u32) -> impl Read {
        Cursor { extents: &self.extents, offset: u64::from(block) * BLOCK as u64 }
    }

    pub fn bytes(&self, block: u32, len: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len.min(BLOCK as u64) as usize);
        if self.at_block(block).take(len).read_to_end(&mut bytes)? as u64 == len { Ok(bytes) } else { Err(damaged()) }
    }

    fn value<T: FromBytes + IntoBytes>(&self, offset: u64) -> io::Result<T> {
        let mut value = T::new_zeroed();
        Cursor { extents: &self.extents, offset }.read_exact(value.as_mut_bytes()).map(|()| value)
    }

    pub(super) fn root(&self) -> io::Result<Inode> {
        self.value(self.offset_of(self.superblock.root_nid.get().into()))
    }

    fn offset_of(&self, number: u64) -> u64 {
        number.saturating_mul(SLOT as u64).saturating_add(u64::from(self.superblock.meta_blkaddr.get()) * BLOCK as u64)
    }

    /// Every name and inode, and no contents.
    pub fn tree(&self) -> io::Result<Tree> {
        let mut tree = Tree { nodes: Vec::new(), ..Tree::default() };
        let mut inodes = Vec::new();
        let root = u64::from(self.superblock.root_nid.get());
        self.load(root, &mut tree, &mut inodes)?;
        let mut nodes = HashMap::from([(root, ROOT)]);
        let mut folder = 0;
        while folder < tree.nodes.len() {
            let entries = if tree.entries(folder).is_some() { self.entries(&inodes[folder].1)? } else { Vec::new() };
            for (name, number) in entries {
                let node = match nodes.get(&number) {
                    Some(known) if tree.entries(*known).is_some() => return Err(damaged()),
                    Some(known) => *known,
                    None => self.load(number, &mut tree, &mut inodes)?,
                };
                nodes.insert(number, node);
                tree.link(folder, &name, node).map_err(|_| damaged())?;
            }
            folder += 1;
        }
        let stored = |(number, inode): (u64, Inode)| Stored { number, links: inode.nlink.get() };
        tree.stored = inodes.into_iter().map(stored).enumerate().collect();
        Ok(tree)
    }

    /// Adds a node, and returns it.
    fn load(&self, number: u64, tree: &mut Tree, inodes: &mut Vec<(u64, Inode)>) -> io::Result<usize> {
        let offset = self.offset_of(number);
        let inode: Inode = self.value(offset)?;
        if inode.format != EXTENDED_AND_PLAIN || inodes.len() > 2 * MAX_ENTRIES {
            return Err(damaged());
        }
        let mut xattrs = vec![0; usize::from(inode.xattr_icount.get().saturating_sub(1)) * 4];
        Cursor { extents: &self.extents, offset: offset + (INODE + XATTR_HEADER) as u64 }.read_exact(&mut xattrs)?;
        let meta = Meta {
            mode: inode.mode.get().into(),
            uid: inode.uid.get(),
            gid: inode.gid.get(),
            mtime: inode.mtime.get() as i64,
            mtime_nanos: inode.mtime_nsec.get(),
            xattrs: xattrs.into(),
        };
        let (block, size) = (inode.raw_blkaddr.get(), inode.size.get());
        let content = match meta.mode & libc::S_IFMT {
            libc::S_IFDIR => Content::Folder(BTreeMap::new()),
            libc::S_IFREG => Content::File { block, size },
            libc::S_IFLNK => Content::Symlink(self.bytes(block, size.min(BLOCK as u64))?.into()),
            _ => Content::Special(block),
        };
        tree.nodes.push(Node { meta, content });
        inodes.push((number, inode));
        Ok(tree.nodes.len() - 1)
    }

    /// Each name with its inode's number.
    fn entries(&self, folder: &Inode) -> io::Result<Vec<(Name, u64)>> {
        let mut entries = Vec::new();
        for block in self.bytes(folder.raw_blkaddr.get(), folder.size.get())?.chunks(BLOCK) {
            let (first, _) = Dirent::read_from_prefix(block).map_err(|_| damaged())?;
            let records = block.get(..first.nameoff.get().into()).ok_or_else(damaged)?;
            let records: Vec<_> = records.chunks(DIRENT).flat_map(Dirent::read_from_bytes).collect();
            for (index, record) in records.iter().enumerate() {
                let end = records.get(index + 1).map_or(block.len(), |next| next.nameoff.get().into());
                let padded = block.get(record.nameoff.get().into()..end).ok_or_else(damaged)?;
                let name = padded.split(|byte| *byte == 0).next().unwrap_or(padded);
                if name != b"." && name != b".." {
                    entries.push((name.into(), record.nid.get()));
                }
            }
        }
        Ok(entries)
    }
}

struct Cursor<'a> {
    extents: &'a [Extent],
    offset: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut skipped = self.offset;
        for Extent { file, bytes } in self.extents {
            let len = bytes.end - bytes.start;
            if skipped < len {
                let most = (len - skipped).min(buffer.len() as u64) as usize;
                let count = file.read_at(&mut buffer[..most], bytes.start + skipped)?;
                self.offset += count as u64;
                return Ok(count);
            }
            skipped -= len;
        }
        Ok(0)
    }
}
