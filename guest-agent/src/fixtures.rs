//! What an embedding program, such as the gateway driver, needs in place before the main process starts.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use berth_protocol::accounts::entries;
use berth_protocol::{Account, Fixtures};
use nix::mount::MsFlags;

use crate::agent::Agent;
use crate::disk::Disk;
use crate::files::{clear_way, make_folder, make_parent, put, read_text, unless_absent};
use crate::root::mount_at;
use crate::{accounts, net};

pub fn apply(agent: &Agent, fixtures: &Fixtures) -> Result<()> {
    let disk = &agent.disk;
    for (folder, mode) in &fixtures.tmpfs {
        mount_tmpfs(disk, folder, *mode)?;
    }
    for (path, target) in fixtures.links.iter().filter(|(path, _)| !Path::new(path).is_symlink()) {
        disk.tolerate(link(path, target).with_context(|| format!("linking {path}")))?;
    }
    if let Some(account) = &fixtures.account {
        disk.tolerate(add_account(account).context("adding an account"))?;
    }
    for file in &fixtures.files {
        disk.tolerate(put(&file.path, file.mode, &file.text).with_context(|| format!("writing {}", file.path)))?;
    }
    for (name, value) in &fixtures.sysctls {
        fs::write(format!("/proc/sys/{name}"), value).with_context(|| format!("setting {name}"))?;
    }
    for port in &fixtures.host_ports {
        net::lead_to_host(&agent.supervisor, *port).context("listening for the host's ports")?;
    }
    Ok(())
}

/// Mounts at a place that a workload may have taken for something else.
fn mount_tmpfs(disk: &Disk, target: &str, mode: u32) -> Result<()> {
    if disk.is_used() {
        clear_way(target).with_context(|| format!("clearing {target}"))?;
    }
    mount_at(target, "tmpfs", "tmpfs", MsFlags::MS_NOSUID | MsFlags::MS_NODEV, &format!("mode={mode:o}"))
}

fn link(path: &str, target: &str) -> std::io::Result<()> {
    unless_absent(fs::remove_dir_all(path))?;
    make_parent(path)?;
    symlink(target, path)
}

fn add_account(Account { name, id, home }: &Account) -> Result<()> {
    let gid = entries(&read_text("/etc/group")).find(|entry| entry.0 == name).map_or(*id, |entry| entry.1);
    for (path, mode, fields) in [
        ("/etc/group", 0o644, format!("x:{gid}:")),
        ("/etc/gshadow", 0o600, "!::".into()),
        ("/etc/passwd", 0o644, format!("x:{id}:{gid}::{home}:/bin/bash")),
        ("/etc/shadow", 0o600, "!:20000:0:99999:7:::".into()),
    ] {
        let text = read_text(path);
        if !text.lines().any(|line| line.split(':').next() == Some(name)) {
            let gap = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
            // A FIFO in its place must not stop the agent.
            let mut file =
                File::options().append(true).create(true).mode(mode).custom_flags(libc::O_NONBLOCK).open(path)?;
            writeln!(file, "{gap}{name}:{fields}")?;
        }
    }
    let user = accounts::find(name)?;
    make_folder(home)?;
    fs::set_permissions(home, fs::Permissions::from_mode(0o755))?;
    let mut pending = vec![PathBuf::from(home)];
    while let Some(path) = pending.pop() {
        let metadata = path.symlink_metadata()?;
        // Changing an owner copies the file up from the image, so those that are right are left alone.
        if (metadata.uid(), metadata.gid()) != (user.uid, user.gid) {
            lchown(&path, Some(user.uid), Some(user.gid))?;
        }
        if metadata.is_dir() {
            for entry in fs::read_dir(path)? {
                pending.push(entry?.path());
            }
        }
    }
    Ok(())
}
