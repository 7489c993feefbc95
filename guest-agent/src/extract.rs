//! Unpacks any tar archive, for `berth cp -`. It runs in a helper.
//!
//! As with any copy, a file gets its name only once it is whole.

use std::cell::Cell;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail};
use berth_runtime::copy::Owner;
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use tar::{Archive, Entry, EntryType, Header};

use crate::files::{make_folder, unless_absent};

const NOT_WHOLE: &str = "the input is no whole tar archive";

struct Watched<'a, R> {
    source: R,
    has_ended: &'a Cell<bool>,
}

impl<R: Read> Read for Watched<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.source.read(buffer).inspect(|count| self.has_ended.set(*count == 0 && !buffer.is_empty()))
    }
}

pub fn extract(source: impl Read, folder: &Path, owner: Option<Owner>) -> Result<()> {
    if !folder.is_dir() {
        bail!("{} is no folder; an archive is unpacked in one that exists", folder.display());
    }
    let has_ended = Cell::new(false);
    let mut archive = Archive::new(Watched { source, has_ended: &has_ended });
    for entry in archive.entries().context(NOT_WHOLE)? {
        let mut entry = entry.context(NOT_WHOLE)?;
        let name = inside(&entry.path()?)?;
        // The folder that the user named stays as it is.
        if name != Path::new("") && entry.header().entry_type() != EntryType::XGlobalHeader {
            match add(&mut entry, folder, &folder.join(&name), owner) {
                Err(_) if has_ended.get() => bail!("{NOT_WHOLE}: it ends in {}", name.display()),
                added => added.with_context(|| name.display().to_string())?,
            }
        }
    }
    // The reader takes a bare end of file for the end of the archive; a whole one has a second zero block.
    let mut rest = archive.into_inner();
    rest.read_exact(&mut [0; 512]).context(NOT_WHOLE)?;
    Ok(io::copy(&mut rest, &mut io::sink()).map(drop)?)
}

/// A path of the archive's, from the folder that it is unpacked in.
fn inside(path: &Path) -> Result<PathBuf> {
    if path.components().any(|part| part == Component::ParentDir) {
        bail!("refused the entry {path:?}, which leads outside the folder");
    }
    Ok(path.components().filter(|part| matches!(part, Component::Normal(_))).collect())
}

fn add(entry: &mut Entry<'_, impl Read>, folder: &Path, path: &Path, owner: Option<Owner>) -> Result<()> {
    let xattrs = xattrs(entry)?;
    let header = entry.header().clone();
    if header.entry_type().is_dir() {
        make_folder(path)?;
        return Ok(set_attributes(path, &header, owner, &xattrs)?);
    }
    make_folder(path.with_file_name(""))?;
    let unfinished = path.with_file_name(format!(".berth-cp-{}", std::process::id()));
    let mut make = || -> Result<()> {
        match header.entry_type() {
            EntryType::Link => {
                fs::hard_link(folder.join(inside(&entry.link_name()?.unwrap_or_default())?), &unfinished)?
            }
            EntryType::Fifo => mknod(&unfinished, SFlag::S_IFIFO, Mode::empty(), 0)?,
            EntryType::Char => mknod(&unfinished, SFlag::S_IFCHR, Mode::empty(), device(&header)?)?,
            EntryType::Block => mknod(&unfinished, SFlag::S_IFBLK, Mode::empty(), device(&header)?)?,
            _ => drop(entry.unpack(&unfinished)?),
        }
        if header.entry_type() != EntryType::Link {
            set_attributes(&unfinished, &header, owner, &xattrs)?;
        }
        Ok(fs::rename(&unfinished, path)?)
    };
    let made = make();
    // It is also still there if both names were one file already.
    unless_absent(fs::remove_file(&unfinished))?;
    made
}

/// Each name with its value.
fn xattrs(entry: &mut Entry<'_, impl Read>) -> Result<Vec<(String, Vec<u8>)>> {
    let mut xattrs = Vec::new();
    for record in entry.pax_extensions()?.into_iter().flatten() {
        let record = record.context("it has an attribute that cannot be read; make the archive without --xattrs")?;
        let key = record.key()?;
        if key.starts_with("GNU.sparse.") {
            bail!("it is sparse in the PAX format; make the archive without --sparse, or with --format=gnu");
        }
        if let Some(name) = key.strip_prefix("SCHILY.xattr.") {
            xattrs.push((name.into(), record.value_bytes().into()));
        }
    }
    Ok(xattrs)
}

/// A new owner takes the setuid bit and capabilities away, and so comes first.
fn set_attributes(path: &Path, header: &Header, owner: Option<Owner>, xattrs: &[(String, Vec<u8>)]) -> io::Result<()> {
    match owner {
        Some(Owner { uid, gid }) => lchown(path, Some(uid.as_raw()), Some(gid.as_raw()))?,
        None => lchown(path, Some(header.uid()? as u32), Some(header.gid()? as u32))?,
    }
    if !path.is_symlink() {
        fs::set_permissions(path, PermissionsExt::from_mode(header.mode()?))?;
    }
    for (name, value) in xattrs {
        match xattr::set(path, name, value) {
            // Those of another system, such as macOS, mean nothing here.
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {}
            set => set?,
        }
    }
    Ok(())
}

fn device(header: &Header) -> io::Result<u64> {
    Ok(makedev(header.device_major()?.unwrap_or(0).into(), header.device_minor()?.unwrap_or(0).into()))
}
