//! What is mounted in the guest besides shares, and where any mount may be.

use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::name::Name;
use crate::volume::Volume;

/// QEMU's machine has room for no more disks.
const MAX_VOLUMES: usize = 4;

/// A disk that outlasts its sandboxes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamedVolume {
    pub name: Name,
    pub guest: String,
    pub read_only: bool,
}

/// A folder in the guest's memory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tmpfs {
    pub guest: String,
    /// As `mount -o` takes them.
    pub options: String,
}

/// The guest's path, with no slash to spare.
pub(crate) fn target(guest: &str) -> PathBuf {
    Path::new(guest).components().collect()
}

/// Whether each can be mounted where it says, and none would hide another.
pub(crate) fn check(shares: &[Volume], volumes: &[NamedVolume], tmpfs: &[Tmpfs]) -> Result {
    if volumes.len() > MAX_VOLUMES {
        return Err(Error::invalid(format!("a sandbox has at most {MAX_VOLUMES} volumes; keep several caches in one")));
    }
    for (index, volume) in volumes.iter().enumerate() {
        if volumes[..index].iter().any(|earlier| earlier.name == volume.name) {
            return Err(Error::invalid(format!("volume {} is mounted twice; mount it once", volume.name)));
        }
    }
    // The same share may be given twice.
    let distinct = shares.iter().enumerate().filter(|(index, share)| !shares[..*index].contains(share));
    let mut mounts: Vec<_> = distinct.map(|(_, share)| ("share", &share.guest)).collect();
    mounts.extend(volumes.iter().map(|volume| ("volume", &volume.guest)));
    mounts.extend(tmpfs.iter().map(|tmpfs| ("tmpfs", &tmpfs.guest)));
    for (index, &(kind, guest)) in mounts.iter().enumerate() {
        check_target(kind, guest)?;
        if let Some((other, _)) = mounts[..index].iter().find(|(_, earlier)| target(earlier) == target(guest)) {
            let both = if *other == kind { kind } else { "mount" };
            return Err(Error::invalid(format!("two {both}s are at {guest:?}; leave one out, or put it elsewhere")));
        }
    }
    Ok(())
}

fn check_target(kind: &str, guest: &str) -> Result {
    let target = target(guest);
    if target.components().any(|part| part == Component::ParentDir) {
        return Err(Error::invalid(format!("the {kind} at {guest:?} has .. in its path; write it without")));
    }
    if kind != "share" && !target.is_absolute() {
        return Err(Error::invalid(format!("the {kind}'s path {guest:?} is not absolute; begin it with /")));
    }
    let is_at = |paths: [&str; 2]| paths.iter().any(|path| target == Path::new(path));
    if is_at(["/", "/proc"]) || (kind != "share" && is_at(["/dev", "/sys"])) {
        return Err(Error::invalid(format!("the guest needs {guest:?} for itself; put the {kind} elsewhere")));
    }
    Ok(())
}
