//! The sandbox's own disk, which lies under the root and has no path in it.
//!
//! A boot needs a few inodes and blocks, and a workload may have taken the last. So some are kept in a reserve, which
//! is given up for such a boot and made again after it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sys::statvfs::fstatvfs;
use tracing::warn;

use crate::files::{make_folder, path_of, unless_absent};

/// A new disk is a sparse file and so reads as zeros, which Linux need not write.
pub const EXT4_OPTIONS: &str = "discard,noinit_itable,no_prefetch_block_bitmaps";
const EXT4_IOC_RESIZE_FS: u64 = 0x4008_6610;
const SECTORS_PER_BLOCK: u64 = 8;

const RESERVE: &str = "reserve";
/// Folders, because each takes both an inode and a block.
const RESERVED_FOLDERS: u64 = 8;
/// Each boot writes these anew. With `lost+found`, they are all that a disk from before the reserve has to spare.
const EXPENDABLE: [&str; 3] = ["upper/etc/hostname", "upper/etc/hosts", "upper/etc/resolv.conf"];

#[derive(Debug)]
pub struct Disk {
    root: File,
    /// The root of the image, which has no path either.
    image: File,
    /// A workload may have changed its files.
    used: AtomicBool,
    reserve_is_due: AtomicBool,
}

impl Disk {
    /// `path` is where it has just been mounted. This makes sure of room for the boot.
    pub fn prepare(path: &Path, image: File) -> Result<Self> {
        let root = File::open(path)?;
        let used = path.join("upper").try_exists()?;
        let space = fstatvfs(&root)?;
        let cramped = space.files_free() < RESERVED_FOLDERS || space.blocks_available() < 2 * RESERVED_FOLDERS;
        if cramped {
            release_reserve(path).context("making room for the boot")?;
        } else {
            make_reserve(path).context("setting room aside")?;
        }
        Ok(Self { root, image, used: used.into(), reserve_is_due: cramped.into() })
    }

    pub fn path(&self) -> PathBuf {
        path_of(self.root.as_raw_fd())
    }

    /// Of the image's root and of the disk's, for a helper.
    pub fn descriptors(&self) -> [RawFd; 2] {
        [self.image.as_raw_fd(), self.root.as_raw_fd()]
    }

    /// Makes the file system as large as the disk, if it is not.
    pub fn grow(&self) -> Result<()> {
        let blocks = fs::read_to_string("/sys/block/vdb/size")?.trim().parse::<u64>()? / SECTORS_PER_BLOCK;
        let remount = |option: &str| {
            let flags = MsFlags::MS_REMOUNT | MsFlags::MS_NOATIME;
            mount(None::<&str>, &self.path(), None::<&str>, flags, Some(option))
        };
        // Unless it may clear the new inode tables later, Linux writes all of them now.
        remount("init_itable")?;
        // SAFETY: the request reads one 64-bit integer.
        let grown = Errno::result(unsafe { libc::ioctl(self.root.as_raw_fd(), EXT4_IOC_RESIZE_FS, &blocks) });
        remount("noinit_itable")?;
        Ok(grown.map(drop)?)
    }

    pub fn is_used(&self) -> bool {
        self.used.load(Ordering::Relaxed)
    }

    /// For a step of the boot that depends on the guest's files. If a workload may have spoilt those, the sandbox must
    /// start all the same, so that its user can mend them.
    pub fn tolerate(&self, step: Result<()>) -> Result<()> {
        match step {
            Err(error) if self.is_used() => {
                warn!("the boot goes on after a failure: {error:#}");
                Ok(())
            }
            step => step,
        }
    }

    /// The boot is over, and the workload comes next.
    pub fn hand_over(&self) {
        self.used.store(true, Ordering::Relaxed);
        if self.reserve_is_due.swap(false, Ordering::Relaxed)
            && let Err(error) = make_reserve(&self.path())
        {
            warn!(%error, "cannot set room aside for the next boot");
        }
    }

    /// Fails if any write since the boot has failed. Linux says that only once, so nothing else may ask it.
    pub fn flush(&self) -> io::Result<()> {
        nix::unistd::sync();
        Ok(nix::unistd::syncfs(&self.root)?)
    }
}

/// Takes as much of it as there is room for.
fn make_reserve(disk: &Path) -> io::Result<()> {
    for number in 0..RESERVED_FOLDERS {
        match make_folder(disk.join(format!("{RESERVE}/{number}"))) {
            Err(error) if error.kind() == ErrorKind::StorageFull => break,
            made => made?,
        }
    }
    Ok(())
}

fn release_reserve(disk: &Path) -> io::Result<()> {
    // One that cannot be removed, because the workload has put something else there, is only no help.
    for path in EXPENDABLE.iter().filter(|_| !disk.join("upper/etc").is_symlink()) {
        drop(fs::remove_file(disk.join(path)));
    }
    drop(fs::remove_dir(disk.join("lost+found")));
    unless_absent(fs::remove_dir_all(disk.join(RESERVE)))
}
