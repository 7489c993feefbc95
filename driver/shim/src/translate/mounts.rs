//! Sorts a container's mounts into the guest's own, copies and shares.

use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Context, Result};
use berth_client::{CopiedMount, Options, Tmpfs, Volume};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use oci_spec::runtime::Mount;

use super::refusal::refuse;

/// Every guest has these by itself.
const GUESTS_OWN: [&str; 6] = ["/proc", "/dev", "/dev/pts", "/dev/mqueue", "/sys", "/sys/fs/cgroup"];
const SHARED_MEMORY: &str = "/dev/shm";
const COPIED_FILES: [&str; 3] = ["/etc/hosts", "/etc/hostname", "/etc/resolv.conf"];
/// The kubelet's folders for the kinds of volume that it writes from the API.
const COPIED_VOLUMES: [&str; 4] =
    ["kubernetes.io~configmap", "kubernetes.io~secret", "kubernetes.io~projected", "kubernetes.io~downward-api"];
const NO_TMPFS_OPTIONS: [&str; 4] = ["strictatime", "relatime", "private", "rprivate"];

/// Adds the shares and the folders in memory to `options`, and returns the copies.
pub fn add(options: &mut Options, mounts: &[Mount]) -> Result<Vec<CopiedMount>> {
    let mut copies = Vec::new();
    for (index, mount) in mounts.iter().enumerate() {
        if mounts[index + 1..].iter().any(|later| later.destination() == mount.destination()) {
            continue;
        }
        let guest = mount.destination().display().to_string();
        let flags = mount.options().as_deref().unwrap_or_default();
        let kind = mount.typ().as_deref().unwrap_or_default();
        if kind == "bind" || flags.iter().any(|flag| flag == "bind" || flag == "rbind") {
            let source = mount.source().as_deref().with_context(|| format!("the mount at {guest} has no source"))?;
            copies.extend(add_bind(options, source, guest, flags)?);
        } else if guest == SHARED_MEMORY {
            let size = flags.iter().find_map(|flag| flag.strip_prefix("size="));
            options.shm_size = size.map(berth_client::text::size).transpose()?;
        } else if kind == "tmpfs" && guest != "/dev" {
            options.tmpfs.push(tmpfs(guest, flags));
        } else if !GUESTS_OWN.contains(&guest.as_str()) {
            return Err(refuse(format_args!("a mount of {kind} at {guest}")));
        }
    }
    Ok(copies)
}

fn tmpfs(guest: String, flags: &[String]) -> Tmpfs {
    // Unlike berth's, a runtime's allows all that its options do not forbid.
    let flags = flags.iter().map(String::as_str).filter(|flag| !NO_TMPFS_OPTIONS.contains(flag));
    Tmpfs { guest, options: ["exec", "suid", "dev"].into_iter().chain(flags).collect::<Vec<_>>().join(",") }
}

fn add_bind(options: &mut Options, source: &Path, guest: String, flags: &[String]) -> Result<Option<CopiedMount>> {
    let host = source.canonicalize().with_context(|| format!("finding {}", source.display()))?;
    let kind = host.metadata()?.file_type();
    if !kind.is_dir() && !kind.is_file() {
        let what = if kind.is_socket() || kind.is_fifo() { "socket or FIFO" } else { "device" };
        return Err(refuse(format_args!("the host's {what} {}", source.display())));
    }
    if Path::new(&guest) == Path::new("/dev") || host == Path::new("/dev") {
        return Err(refuse("the host's devices (/dev)"));
    }
    if flags.iter().any(|flag| flag == "shared" || flag == "rshared") {
        return Err(refuse(format_args!("mountPropagation: Bidirectional, at {guest}")));
    }
    let read_only = flags.iter().any(|flag| flag == "ro" || flag == "rro");
    let is_named = |up: usize, name: &str| source.ancestors().nth(up).is_some_and(|folder| folder.ends_with(name));
    // The kubelet has it at pods/POD/containers/CONTAINER/ID.
    let is_returned = kind.is_file() && is_named(2, "containers") && is_named(4, "pods");
    let is_small = COPIED_VOLUMES.iter().any(|name| is_named(1, name)) || COPIED_FILES.contains(&guest.as_str());
    if is_returned || is_small {
        return Ok(Some(CopiedMount { host, guest, read_only, is_returned }));
    }
    let file_system = statfs(&host)?;
    if guest == SHARED_MEMORY && file_system.filesystem_type() == TMPFS_MAGIC && host != Path::new(SHARED_MEMORY) {
        options.shm_size = Some(file_system.blocks() * file_system.block_size().unsigned_abs());
    } else {
        options.volumes.push(Volume { host, guest, read_only });
    }
    Ok(None)
}
