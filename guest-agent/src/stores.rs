//! The folders in which container engines keep their images.
//!
//! An overlay cannot write to another overlay, which the root is. So each is a folder of the sandbox's disk itself.

use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use tracing::warn;

use crate::disk::Disk;
use crate::files::make_folder;
use crate::root;

const PARENT: &str = "/var/lib";
/// Each with its place on the disk.
const STORES: [(&str, &str); 3] = [
    ("/var/lib/docker", "stores/docker"),
    ("/var/lib/containerd", "stores/containerd"),
    ("/var/lib/containers/storage", "stores/podman"),
];

/// Those that are mounted.
#[derive(Debug)]
pub struct Stores(Vec<&'static str>);

impl Stores {
    /// One that has files in the root, from the image or from before, is left as it is.
    pub fn mount(disk: &Disk) -> Self {
        let mut mounted = Vec::new();
        for (target, source) in STORES.into_iter().filter(|_| Path::new(PARENT).is_dir()) {
            match bind_if_vacant(&disk.path().join(source), Path::new(target)) {
                Ok(true) => mounted.push(target),
                Ok(false) => {}
                Err(error) => warn!(target, %error, "a container engine cannot use overlays there"),
            }
        }
        Self(mounted)
    }

    pub fn folders(&self) -> impl Iterator<Item = &'static str> {
        self.0.iter().copied()
    }

    pub fn make_read_only(&self) -> Result<()> {
        self.folders().try_for_each(|folder| root::set_read_only(folder, true).context(folder))
    }
}

fn bind_if_vacant(source: &Path, target: &Path) -> io::Result<bool> {
    let is_vacant = match target.symlink_metadata() {
        Ok(found) => found.is_dir() && target.read_dir()?.next().is_none(),
        Err(error) if error.kind() == ErrorKind::NotFound => make_folder(target).map(|()| true)?,
        Err(error) => return Err(error),
    };
    if is_vacant {
        make_folder(source)?;
        mount(Some(source), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
    }
    Ok(is_vacant)
}
