//! Replaces a file, so that a reader sees the old contents or the new, and never a part.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::Result;
use berth_protocol::UserAttributes;
use berth_runtime::copy::Owner;
use nix::unistd::{AccessFlags, access, geteuid};

use super::failure::not_a_file;
use super::{attributes, folders};
use crate::files::unless_absent;

/// How the names of unfinished files begin. A watcher tells by them what their renaming means.
pub const CREATING: &str = ".berth-creating-";
pub const REPLACING: &str = ".berth-replacing-";
const NEW_MODE: u32 = 0o644;

/// What a file is given beside its contents.
pub struct Marks {
    pub mode: Option<u32>,
    pub owner: Option<Owner>,
    pub attributes: UserAttributes,
}

/// A link stays one. Unless `marks` has them, a file that is there keeps its mode, and its owner if root writes it.
pub fn replace(path: &Path, marks: Marks, pieces: impl Read) -> Result<Metadata> {
    let (target, old) = match path.canonicalize() {
        Ok(target) => (target.clone(), Some(target.metadata()?)),
        Err(error) if error.kind() == ErrorKind::NotFound => (dangling_target(path), None),
        Err(error) => return Err(error.into()),
    };
    match &old {
        Some(old) if !old.is_file() => return Err(not_a_file(path)),
        Some(_) => access(&target, AccessFlags::W_OK).map_err(io::Error::from)?,
        None => folders::make_parent(&target, marks.owner)?,
    }
    let prefix = if old.is_some() { REPLACING } else { CREATING };
    let unfinished = target.with_file_name(format!("{prefix}{:016x}", rand::random::<u64>()));
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&unfinished)?;
    let finish = || {
        copy_pieces(pieces, &mut file)?;
        if let Some(old) = old.as_ref().filter(|_| geteuid().is_root()) {
            fchown(&file, Some(old.uid()), Some(old.gid()))?;
        }
        attributes::write(&file, &marks.attributes)?;
        let mode = marks.mode.or(old.map(|old| old.mode())).unwrap_or(NEW_MODE);
        file.set_permissions(PermissionsExt::from_mode(mode))?;
        fs::rename(&unfinished, &target)?;
        // Only now, so that a watcher is told of the new owner.
        if let Some(Owner { uid, gid }) = marks.owner {
            fchown(&file, Some(uid.as_raw()), Some(gid.as_raw()))?;
        }
        file.metadata()
    };
    Ok(finish().or_else(|error| unless_absent(fs::remove_file(&unfinished)).and(Err(error)))?)
}

fn dangling_target(path: &Path) -> PathBuf {
    path.read_link().map_or(path.to_owned(), |target| path.with_file_name("").join(target))
}

fn copy_pieces(mut pieces: impl Read, file: &mut File) -> io::Result<()> {
    loop {
        let mut length = [0; 4];
        pieces.read_exact(&mut length)?;
        match u32::from_le_bytes(length) {
            0 => return Ok(()),
            length => io::copy(&mut pieces.by_ref().take(length.into()), file)?,
        };
    }
}
