//! What programs expect of a Linux machine, and get there from udev, `sysctl.d` or a container's runtime.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};

use crate::disk::Disk;

const SETTINGS: [(&str, &str); 6] = [
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
    ("vm/max_map_count", "1048576"),
    // Linux fits these to the memory, of which a sandbox has less than programs count on.
    ("fs/file-max", "9223372036854775807"),
    ("fs/inotify/max_user_watches", "524288"),
    ("fs/inotify/max_user_instances", "1024"),
];
const DEVICES_FOR_ALL: [&str; 2] = ["/dev/fuse", "/dev/net/tun"];

pub fn provide(disk: &Disk) -> Result<()> {
    for (name, value) in SETTINGS {
        fs::write(format!("/proc/sys/{name}"), value).with_context(|| format!("setting {name}"))?;
    }
    // It makes room for huge pages, which the guest has none of, and would wake it twice a second.
    match fs::write("/proc/sys/vm/compaction_proactiveness", "0") {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        written => written.context("turning off compaction in the background")?,
    }
    for (link, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{link}"))?;
    }
    // A kernel of the user's own may lack them.
    for device in DEVICES_FOR_ALL.into_iter().filter(|device| Path::new(device).exists()) {
        fs::set_permissions(device, Permissions::from_mode(0o666)).context(device)?;
    }
    // Programs take this device to mean that they can reach their own vsock address, and then wait for good.
    fs::remove_file("/dev/vsock").context("removing /dev/vsock")?;
    if Path::new("/etc").is_dir() && fs::symlink_metadata("/etc/mtab").is_err() {
        disk.tolerate(symlink("/proc/mounts", "/etc/mtab").context("linking /etc/mtab"))?;
    }
    Ok(())
}
