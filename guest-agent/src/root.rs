//! The guest's file systems: the image under the sandbox's disk, moved onto `/`.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, chroot, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sys::stat::{Mode, umask};

#[derive(Debug, Clone, Copy)]
pub struct Memory {
    pub total: u64,
    pub available: u64,
}

pub fn memory() -> Result<Memory> {
    let text = fs::read_to_string("/proc/meminfo")?;
    let bytes = |key| figure(&text, key).map(|kib| kib << 10).context("reading /proc/meminfo");
    Ok(Memory { total: bytes("MemTotal:")?, available: bytes("MemAvailable:")? })
}

/// The number after `key` in one of the kernel's tables.
pub fn figure(table: &str, key: &str) -> Option<u64> {
    table.split_whitespace().skip_while(|word| *word != key).nth(1)?.parse().ok()
}

pub fn make_folder(path: impl AsRef<Path>) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(path)
}

pub fn make_parent(path: &str) -> io::Result<()> {
    Path::new(path).parent().map_or(Ok(()), make_folder)
}

/// Puts a file at `path`, whatever is there: nothing, another file or a link.
pub fn put(path: &str, mode: u32, text: &str) -> io::Result<()> {
    let unfinished = format!("{path}.berth");
    let mut options = File::options();
    options.write(true).create(true).truncate(true).mode(mode).custom_flags(libc::O_NOFOLLOW);
    let mut file = match options.open(&unfinished) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            make_parent(path)?;
            options.open(&unfinished)?
        }
        opened => opened?,
    };
    file.write_all(text.as_bytes())?;
    file.set_permissions(fs::Permissions::from_mode(mode))?;
    // Renaming over a file would make ext4 write the new one out at once.
    unless_absent(fs::remove_file(path))?;
    fs::rename(unfinished, path)
}

/// The outcome of a removal, which has succeeded if there was nothing to remove.
pub fn unless_absent(removal: io::Result<()>) -> io::Result<()> {
    match removal {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

pub fn mount_at(target: &str, kind: &str, source: &str, flags: MsFlags, options: &str) -> Result<()> {
    make_folder(target).with_context(|| format!("making {target}"))?;
    mount(Some(source), target, Some(kind), flags, Some(options))
        .with_context(|| format!("mounting {kind} on {target}"))
}

pub fn mount_all() -> Result<()> {
    umask(Mode::from_bits_truncate(0o022));
    let (none, plain) = (MsFlags::empty(), MsFlags::MS_NOSUID | MsFlags::MS_NODEV);
    mount_at("/dev", "devtmpfs", "dev", MsFlags::MS_NOSUID, "")?;
    mount_at("/image", "erofs", "/dev/vda", MsFlags::MS_RDONLY, "")?;
    mount_at("/disk", "ext4", "/dev/vdb", MsFlags::MS_NOATIME, "discard,noinit_itable,no_prefetch_block_bitmaps")?;
    make_folder("/disk/upper").and_then(|()| make_folder("/disk/work"))?;
    // Without the last three, renaming a folder of the image fails, its hard links come apart, and a listing and
    // `stat` disagree on inode numbers.
    let layers = "lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on,index=on,xino=on";
    mount_at("/new", "overlay", "root", none, layers)?;
    // Moved, not just entered: under a plain chroot no user namespace can be made.
    std::env::set_current_dir("/new")?;
    mount(Some("."), "/", None::<&str>, MsFlags::MS_MOVE, None::<&str>)?;
    chroot(".")?;
    for (target, kind, flags, options) in [
        ("/dev", "devtmpfs", MsFlags::MS_NOSUID, ""),
        ("/proc", "proc", plain, ""),
        ("/sys", "sysfs", plain, ""),
        ("/sys/fs/cgroup", "cgroup2", plain, "favordynmods"),
        ("/dev/pts", "devpts", MsFlags::MS_NOSUID, "gid=5,mode=620,ptmxmode=666"),
        ("/dev/shm", "tmpfs", plain, "mode=1777,size=40%"),
        ("/dev/mqueue", "mqueue", plain, ""),
    ] {
        mount_at(target, kind, kind, flags, options)?;
    }
    for (link, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{link}"))?;
    }
    // Programs take this device to mean that they can reach their own vsock address, and then wait for good.
    std::fs::remove_file("/dev/vsock").context("removing /dev/vsock")
}
