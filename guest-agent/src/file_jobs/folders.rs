//! Makes folders for an owner.

use std::io;
use std::os::unix::fs::lchown;
use std::path::Path;

use berth_runtime::copy::Owner;

use crate::files::make_folder;

/// With its parents. Those that are there keep their owners.
pub fn make(path: &Path, owner: Option<Owner>) -> io::Result<()> {
    let Some(Owner { uid, gid }) = owner else { return make_folder(path) };
    // What a `..` leads to was there before.
    let is_new = |folder: &&Path| folder.file_name().is_some() && folder.symlink_metadata().is_err();
    let new: Vec<&Path> = path.ancestors().take_while(is_new).collect();
    make_folder(path)?;
    new.into_iter().try_for_each(|folder| lchown(folder, Some(uid.as_raw()), Some(gid.as_raw())))
}

pub fn make_parent(path: &Path, owner: Option<Owner>) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| make(parent, owner))
}
