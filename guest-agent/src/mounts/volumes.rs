//! Named volumes. Each is an ext4 disk, of which a sandbox sees only one folder, and so no `lost+found`.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use berth_protocol::accounts::User;
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::stat::{Mode, SFlag, UtimensatFlags, mknod, utimensat};
use nix::sys::time::TimeSpec;
use parking_lot::Mutex;

use super::target::is_on_root;
use crate::disk::EXT4_OPTIONS;
use crate::files::unless_absent;
use crate::root::mount_at;

/// The whole disk is here until its folder is in place.
const STAGE: &str = "/dev/volume";
const DATA: &str = "/dev/volume/data";
const UNFINISHED: &str = "/dev/volume/data.new";
/// The image and the sandbox's own disk come before.
const FIRST_DEVICE: u8 = b'c';
const PLATFORM_BUS: &str = "/sys/bus/platform";
const FIFREEZE: u64 = 0xc004_5877;

/// The roots of those that are written.
#[derive(Debug, Default)]
pub struct Volumes(Mutex<Vec<File>>);

impl Volumes {
    /// A volume that has never been written begins as a copy of `target`, which `owner` takes over.
    pub(super) fn mount(&self, position: u8, target: &str, read_only: bool, owner: Option<User>) -> Result<()> {
        let device = format!("/dev/vd{}", char::from(FIRST_DEVICE + position));
        let access = if read_only { MsFlags::MS_RDONLY } else { MsFlags::empty() };
        mount_at(STAGE, "ext4", &device, access | MsFlags::MS_NOATIME, EXT4_OPTIONS)
            .context("the volume is damaged; run e2fsck on `disk` in its folder, or remove it")?;
        if !read_only {
            let root = File::open(STAGE)?;
            if !Path::new(DATA).try_exists()? {
                fill(target, owner).context("copying the image's files into the new volume")?;
                nix::unistd::syncfs(&root)?;
            }
            self.0.lock().push(root);
        }
        if Path::new(DATA).try_exists()? {
            mount(Some(DATA), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
        } else {
            mount_at(target, "tmpfs", "volume", MsFlags::MS_RDONLY, "mode=755")?;
        }
        umount2(STAGE, MntFlags::MNT_DETACH)?;
        Ok(fs::remove_dir(STAGE)?)
    }

    /// Writes each out and empties its journal, so that a reader can mount it. Nothing may be written afterwards.
    pub fn close(&self) -> io::Result<()> {
        for root in self.0.lock().iter() {
            nix::unistd::syncfs(root)?;
            // SAFETY: the request reads no argument.
            match Errno::result(unsafe { libc::ioctl(root.as_raw_fd(), FIFREEZE, 0) }) {
                // The workload has frozen it already.
                Ok(_) | Err(Errno::EBUSY) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

/// A guest that has booted for a template has found the volumes' places empty. Their order gives them their names.
pub(super) fn find_devices() -> io::Result<()> {
    if Path::new(&format!("/dev/vd{}", char::from(FIRST_DEVICE))).try_exists()? {
        return Ok(());
    }
    let places = (0..).map(|number| format!("virtio-mmio.{number}"));
    for place in places.take_while(|place| Path::new(PLATFORM_BUS).join("devices").join(place).exists()) {
        // That leaves alone a device that has its driver.
        fs::write(Path::new(PLATFORM_BUS).join("drivers_probe"), place)?;
    }
    Ok(())
}

fn fill(target: &str, owner: Option<User>) -> io::Result<()> {
    unless_absent(fs::remove_dir_all(UNFINISHED))?;
    if is_on_root(target)? {
        copy_tree(&Path::new(target).canonicalize()?, Path::new(UNFINISHED))?;
    } else {
        fs::create_dir(UNFINISHED)?;
    }
    if let Some(user) = owner {
        lchown(UNFINISHED, Some(user.uid), Some(user.gid))?;
    }
    // The contents must be on the disk before the name that says so.
    nix::unistd::syncfs(File::open(UNFINISHED)?)?;
    fs::rename(UNFINISHED, DATA)
}

/// Keeps owners, modes, times and extended attributes.
fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    let found = from.symlink_metadata()?;
    if found.is_dir() {
        fs::create_dir(to)?;
        for entry in from.read_dir()? {
            let entry = entry?;
            copy_tree(&entry.path(), &to.join(entry.file_name()))?;
        }
    } else if found.is_file() {
        fs::copy(from, to)?;
    } else if found.is_symlink() {
        symlink(fs::read_link(from)?, to)?;
    } else {
        mknod(to, SFlag::from_bits_truncate(found.mode()), Mode::empty(), found.rdev())?;
    }
    lchown(to, Some(found.uid()), Some(found.gid()))?;
    if !found.is_symlink() {
        fs::set_permissions(to, found.permissions())?;
    }
    for name in xattr::list(from)? {
        xattr::set(to, &name, &xattr::get(from, &name)?.unwrap_or_default())?;
    }
    let time = TimeSpec::new(found.mtime(), found.mtime_nsec());
    Ok(utimensat(AT_FDCWD, to, &time, &time, UtimensatFlags::NoFollowSymlink)?)
}
