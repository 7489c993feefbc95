//! Makes the folder or the file that something is mounted on.

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Context, Result, bail};
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, statfs};

use crate::disk::Disk;
use crate::files::{clear_way, make_folder, make_parent, move_aside};

/// Tells whether it was there already.
pub fn prepare(disk: &Disk, is_folder: bool, target: &str) -> Result<bool> {
    let was_there = Path::new(target).exists();
    let made = make(disk, is_folder, target);
    if is_folder && Path::new(target).is_file() {
        bail!("{target} is a file, which a folder cannot cover; put the mount elsewhere");
    }
    if !is_folder && Path::new(target).is_dir() {
        bail!("{target} is a folder, which a file cannot cover; add the file's name to that path");
    }
    if made.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ReadOnlyFilesystem) {
        bail!("{target} is missing from the read-only share or volume that it is in; create it there first");
    }
    made.map(|()| was_there).with_context(|| format!("making {target}"))
}

fn make(disk: &Disk, is_folder: bool, target: &str) -> io::Result<()> {
    // A workload may have taken the place for something else. What is in a share or a volume is the user's, and stays.
    let may_clear = disk.is_used() && is_on_root(target)?;
    if is_folder {
        if may_clear {
            clear_way(target)?;
        }
        return make_folder(target);
    }
    let path = Path::new(target);
    if may_clear && let Some(parent) = path.parent().and_then(Path::to_str) {
        clear_way(parent)?;
        if path.is_dir() || (path.is_symlink() && !path.exists()) {
            move_aside(path)?;
        }
    }
    if !path.exists() {
        make_parent(target)?;
        File::create(path)?;
    }
    Ok(())
}

/// Whether `path` is, or would be, among the sandbox's own files.
pub fn is_on_root(path: &str) -> io::Result<bool> {
    let folder = Path::new(path).ancestors().find(|above| above.is_dir()).unwrap_or(Path::new("/"));
    Ok(statfs(folder)?.filesystem_type() == OVERLAYFS_SUPER_MAGIC)
}
