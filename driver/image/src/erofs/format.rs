//! The layout of the kernel's `fs/erofs/erofs_fs.h`, as far as berth uses it: extended inodes and plain blocks.

use berth_runtime::layer::Xattr;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const BLOCK: usize = 4096;
pub const INODE: usize = size_of::<Inode>();
/// Inode numbers count slots of this size.
pub const SLOT: usize = 32;
pub const DIRENT: usize = size_of::<Dirent>();
pub const XATTR_HEADER: usize = 12;

pub const SUPERBLOCK_OFFSET: u64 = 1024;
pub const MAGIC: u32 = 0xe0f5_e1e2;
/// In `i_format`: an extended inode whose data is in plain blocks.
pub const EXTENDED_AND_PLAIN: u16 = 1;
/// The types of file, in the order of their numbers in a folder's entry, from 1.
pub const FILE_TYPES: [u32; 7] =
    [libc::S_IFREG, libc::S_IFDIR, libc::S_IFCHR, libc::S_IFBLK, libc::S_IFIFO, libc::S_IFSOCK, libc::S_IFLNK];

/// `erofs_super_block`, as far as it is not zero.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Superblock {
    pub magic: U32,
    pub checksum: U32,
    pub feature_compat: U32,
    pub blkszbits: u8,
    pub sb_extslots: u8,
    pub root_nid: U16,
    pub inos: U64,
    pub build_time: U64,
    pub build_time_nsec: U32,
    pub blocks: U32,
    pub meta_blkaddr: U32,
    pub xattr_blkaddr: U32,
    pub uuid: [u8; 16],
}

/// `erofs_inode_extended`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Inode {
    pub format: U16,
    pub xattr_icount: U16,
    pub mode: U16,
    pub reserved: U16,
    pub size: U64,
    /// Its first block, or for a device its number.
    pub raw_blkaddr: U32,
    pub ino: U32,
    pub uid: U32,
    pub gid: U32,
    pub mtime: U64,
    pub mtime_nsec: U32,
    pub nlink: U32,
    pub reserved2: [u8; 16],
}

/// `erofs_dirent`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Dirent {
    pub nid: U64,
    pub nameoff: U16,
    pub file_type: u8,
    pub reserved: u8,
}

/// `erofs_xattr_entry`, which the name and the value follow.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct XattrEntry {
    pub name_len: u8,
    pub name_index: u8,
    pub value_size: U16,
}

/// What the name of an extended attribute begins with, by the index that stands for it.
const XATTR_PREFIXES: [(u8, &str); 5] =
    [(1, "user."), (2, "system.posix_acl_access"), (3, "system.posix_acl_default"), (4, "trusted."), (6, "security.")];

/// An extended attribute as an inode holds it. `None` for one that the guest could not use, or that would steer its overlay.
pub fn xattr(name: &[u8], value: &[u8]) -> Option<Vec<u8>> {
    let (index, rest) =
        XATTR_PREFIXES.into_iter().find_map(|(index, prefix)| Some((index, name.strip_prefix(prefix.as_bytes())?)))?;
    let header = XattrEntry {
        name_len: u8::try_from(rest.len()).ok()?,
        name_index: index,
        value_size: u16::try_from(value.len()).ok()?.into(),
    };
    let mut entry = [header.as_bytes(), rest, value].concat();
    entry.resize(entry.len().next_multiple_of(4), 0);
    (!name.starts_with(b"trusted.overlay.")).then_some(entry)
}

/// The reverse of [`xattr`], for all of an inode's.
pub fn xattrs(mut stored: &[u8]) -> Vec<Xattr> {
    let next = || {
        let (entry, rest) = XattrEntry::read_from_prefix(stored).ok()?;
        let (name, rest) = rest.split_at_checked(entry.name_len.into())?;
        let value = rest.get(..entry.value_size.get().into())?;
        let (_, prefix) = XATTR_PREFIXES.into_iter().find(|(index, _)| *index == entry.name_index)?;
        stored = stored.get((size_of::<XattrEntry>() + name.len() + value.len()).next_multiple_of(4)..)?;
        Some(([prefix.as_bytes(), name].concat(), value.into()))
    };
    std::iter::from_fn(next).collect()
}

/// The most that one inode's attributes may take.
pub const MAX_XATTRS: usize = 128 << 10;
