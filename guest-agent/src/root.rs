//! The guest's file systems: the image under the sandbox's disk, moved onto `/`.

use std::fs::{self, File};
use std::os::unix::fs::chroot;
use std::path::Path;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sys::stat::{Mode, umask};

use crate::disk::{Disk, EXT4_OPTIONS};
use crate::files::{clear_way, make_folder, move_aside};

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

pub fn mount_at(target: &str, kind: &str, source: &str, flags: MsFlags, options: &str) -> Result<()> {
    make_folder(target).with_context(|| format!("making {target}"))?;
    mount(Some(source), target, Some(kind), flags, Some(options))
        .with_context(|| format!("mounting {kind} on {target}"))
}

pub fn mount_all() -> Result<Disk> {
    umask(Mode::from_bits_truncate(0o022));
    let (none, plain) = (MsFlags::empty(), MsFlags::MS_NOSUID | MsFlags::MS_NODEV);
    mount_at("/dev", "devtmpfs", "dev", MsFlags::MS_NOSUID, "")?;
    // Out of sight. A user namespace may mount a /proc only if one with nothing mounted in it is somewhere.
    mount_at("/proc", "proc", "proc", plain, "")?;
    mount_at("/image", "erofs", "/dev/vda", MsFlags::MS_RDONLY, "")?;
    mount_at("/disk", "ext4", "/dev/vdb", MsFlags::MS_NOATIME, EXT4_OPTIONS)?;
    let disk = Disk::prepare(Path::new("/disk"), File::open("/image")?)?;
    make_folder("/disk/upper").and_then(|()| make_folder("/disk/work"))?;
    // Without the last three, renaming a folder of the image fails, its hard links come apart, and a listing and
    // `stat` disagree on inode numbers.
    let layers = "lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on,index=on,xino=on";
    mount_at("/new", "overlay", "root", none, layers)?;
    // Moved, not just entered: under a plain chroot no user namespace can be made.
    std::env::set_current_dir("/new")?;
    mount(Some("."), "/", None::<&str>, MsFlags::MS_MOVE, None::<&str>)?;
    chroot(".")?;
    for path in ["/dev", "/proc", "/sys"].into_iter().filter(|_| disk.is_used()) {
        if Path::new(path).is_symlink() {
            move_aside(Path::new(path))?;
        }
        clear_way(path)?;
    }
    for (target, kind, flags, options) in [
        // Its files are in memory, and with those of /dev/shm must leave room for a process that removes them.
        ("/dev", "devtmpfs", MsFlags::MS_NOSUID, "size=4m,nr_inodes=4096"),
        ("/proc", "proc", plain, ""),
        ("/sys", "sysfs", plain, ""),
        ("/sys/fs/cgroup", "cgroup2", plain, "favordynmods"),
        ("/dev/pts", "devpts", MsFlags::MS_NOSUID, "gid=5,mode=620,ptmxmode=666"),
        ("/dev/shm", "tmpfs", plain, "mode=1777,size=40%"),
        ("/dev/mqueue", "mqueue", plain, ""),
    ] {
        mount_at(target, kind, kind, flags, options)?;
    }
    Ok(disk)
}

pub fn set_read_only(mount_point: &str, read_only: bool) -> nix::Result<()> {
    let access = if read_only { MsFlags::MS_RDONLY } else { MsFlags::empty() };
    mount(None::<&str>, mount_point, None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REMOUNT | access, None::<&str>)
}

pub fn resize_shm(bytes: u64) -> nix::Result<()> {
    let flags = MsFlags::MS_REMOUNT | MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    mount(None::<&str>, "/dev/shm", None::<&str>, flags, Some(format!("size={bytes}").as_str()))
}
