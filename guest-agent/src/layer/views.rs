//! The three ways to see a path: as the image has it, as the sandbox does, and on the sandbox's own disk.

use std::fs::Metadata;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};

use nix::errno::Errno;

use crate::files::path_of;

pub struct Views {
    pub image: PathBuf,
    /// The root, with nothing mounted on it.
    pub merged: PathBuf,
    pub upper: PathBuf,
    /// Overlay keeps a file here that has several names in the image, once one of them has been written.
    pub index: PathBuf,
    _root: OwnedFd,
}

impl Views {
    /// `image` and `disk` are descriptors of the agent's.
    pub fn open(image: RawFd, disk: RawFd) -> io::Result<Self> {
        // SAFETY: the path ends in a zero, and the call returns a new descriptor that nothing else owns.
        let root = unsafe {
            let opened = libc::syscall(libc::SYS_open_tree, libc::AT_FDCWD, c"/".as_ptr(), libc::OPEN_TREE_CLONE);
            OwnedFd::from_raw_fd(Errno::result(opened)? as RawFd)
        };
        let of_agent = |fd: RawFd, below: &str| PathBuf::from(format!("/proc/1/task/1/fd/{fd}/{below}"));
        Ok(Self {
            image: of_agent(image, "."),
            merged: path_of(root.as_raw_fd()).join("."),
            upper: of_agent(disk, "upper"),
            index: of_agent(disk, "work/index"),
            _root: root,
        })
    }
}

/// `None` if nothing is there.
pub fn look(path: &Path) -> io::Result<Option<Metadata>> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}
