//! Copies of the host's small files and folders. They are in a tmpfs whose root only the agent can reach.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use berth_protocol::{Access, Copied, CopyChange, MAX_RETURNED};
use nix::mount::{MntFlags, MsFlags, umount2};

use crate::files::{make_folder, path_of, unless_absent};
use crate::root::mount_at;

/// The tmpfs is here until each copy is in its place.
const STAGE: &str = "/dev/copies";

#[derive(Default)]
pub struct Copies(OnceLock<File>);

impl Copies {
    /// Makes an empty copy, and returns the path that it can be bound from.
    pub fn stage(&self, number: u32, is_folder: bool) -> Result<String> {
        if self.0.get().is_none() {
            mount_at(STAGE, "tmpfs", "tmpfs", MsFlags::MS_NODEV | MsFlags::MS_NOSUID, "mode=700,size=10%")?;
            let root = File::open(STAGE)?;
            self.0.get_or_init(|| root);
        }
        let path = format!("{STAGE}/{number}");
        if is_folder { make_folder(&path) } else { File::create(&path).map(drop) }?;
        Ok(path)
    }

    pub fn unstage(&self) -> Result<()> {
        if self.0.get().is_some() {
            umount2(STAGE, MntFlags::MNT_DETACH)?;
            fs::remove_dir(STAGE)?;
        }
        Ok(())
    }

    fn path(&self, number: u32) -> Result<PathBuf> {
        Ok(path_of(self.0.get().context("there are no copies")?.as_raw_fd()).join(number.to_string()))
    }

    pub fn change(&self, number: u32, changes: Vec<CopyChange>) -> Result<()> {
        let copy = self.path(number)?;
        for CopyChange { path, now } in changes {
            let place = if path.is_empty() { copy.clone() } else { copy.join(&path) };
            put(&place, now).with_context(|| format!("copying {path:?}"))?;
        }
        Ok(())
    }

    pub fn read_end(&self, number: u32) -> Result<Vec<u8>> {
        let mut file = File::open(self.path(number)?)?;
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(MAX_RETURNED as u64)))?;
        let mut contents = Vec::new();
        file.take(MAX_RETURNED as u64).read_to_end(&mut contents)?;
        Ok(contents)
    }
}

fn put(path: &Path, now: Copied) -> io::Result<()> {
    match now {
        Copied::Folder(access) => make_folder(path).and_then(|()| give(path, access)),
        Copied::File(access, contents) => {
            // In place, since the file may be mounted by itself.
            let mut file = File::options().write(true).create(true).truncate(false).open(path)?;
            give(path, access)?;
            file.write_all(&contents)?;
            file.set_len(contents.len() as u64)
        }
        Copied::Link(target) => {
            // A new version of a whole folder takes effect by this one rename.
            let unfinished = path.with_added_extension("berth");
            symlink(target, &unfinished)?;
            match fs::rename(&unfinished, path) {
                // Another mount covers this name.
                Err(error) if matches!(error.kind(), ErrorKind::ResourceBusy | ErrorKind::IsADirectory) => {
                    fs::remove_file(&unfinished)
                }
                renamed => renamed,
            }
        }
        Copied::Gone if path.symlink_metadata().is_ok_and(|entry| entry.is_dir()) => fs::remove_dir_all(path),
        Copied::Gone => unless_absent(fs::remove_file(path)),
    }
}

fn give(path: &Path, Access { uid, gid, permissions }: Access) -> io::Result<()> {
    chown(path, Some(uid), Some(gid))?;
    fs::set_permissions(path, Permissions::from_mode(permissions))
}
