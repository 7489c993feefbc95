//! A host folder or file that a guest sees.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};

#[derive(Debug, Clone)]
pub struct Share {
    /// With no link in it.
    pub source: PathBuf,
    /// Where the guest mounts it.
    pub target: PathBuf,
    pub read_only: bool,
    /// The guest's user and group that appear to own the invoking user's files.
    pub guest_uid: u32,
    pub guest_gid: u32,
    /// A file's owner on the host is the one that the guest gives it, which takes root.
    pub has_true_owners: bool,
}

impl Share {
    /// A descriptor that only points at the source. `ELOOP` if a link has come into its path, since a guest that
    /// shares a folder above it may have put one there.
    pub fn open(&self) -> io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        Ok(rustix::fs::openat2(CWD, &self.source, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
    }

    /// Whether it is mounted over the very same files of `outer`, to make that part read-only.
    pub(crate) fn protects_part_of(&self, outer: &Self) -> bool {
        match (self.source.strip_prefix(&outer.source), self.target.strip_prefix(&outer.target)) {
            (Ok(on_host), Ok(in_guest)) => self.read_only && on_host == in_guest,
            _ => false,
        }
    }
}
