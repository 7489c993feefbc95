//! Describes files.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use berth_protocol::{Code, FileEntry, FileKind, FileReport, MAX_LISTED, Refusal, accounts};

use super::attributes;
use crate::files::read_text;

pub struct Reports<W> {
    pub sink: W,
    users: String,
    groups: String,
    count: usize,
}

fn name_of(accounts: &str, id: u32) -> String {
    let entry = accounts::entries(accounts).find(|(_, number, _)| *number == id);
    entry.map_or(id.to_string(), |(name, ..)| name.into())
}

fn kind_of(metadata: &Metadata) -> FileKind {
    match metadata.mode() & libc::S_IFMT {
        libc::S_IFREG => FileKind::File,
        libc::S_IFDIR => FileKind::Folder,
        libc::S_IFLNK => FileKind::Link,
        _ => FileKind::Other,
    }
}

/// `None` if it leads nowhere that this user can see.
fn resolve(link: &Path) -> Option<(String, FileKind)> {
    let target = link.canonicalize().ok()?;
    Some((target.display().to_string(), kind_of(&target.metadata().ok()?)))
}

impl<W: Write> Reports<W> {
    pub fn new(sink: W) -> Self {
        Self { sink, users: read_text("/etc/passwd"), groups: read_text("/etc/group"), count: 0 }
    }

    pub fn entry(&mut self, path: &Path, metadata: &Metadata) -> io::Result<()> {
        let link_target = if metadata.is_symlink() { Some(path.read_link()?.display().to_string()) } else { None };
        let entry = FileEntry {
            path: path.components().collect::<std::path::PathBuf>().display().to_string(),
            kind: kind_of(metadata),
            size: metadata.len(),
            mode: metadata.mode() & 0o7777,
            owner: name_of(&self.users, metadata.uid()),
            group: name_of(&self.groups, metadata.gid()),
            modified_nanos: metadata.mtime().saturating_mul(1_000_000_000).saturating_add(metadata.mtime_nsec()),
            inode: metadata.ino(),
            resolved: link_target.as_ref().and_then(|_| resolve(path)),
            link_target,
            attributes: attributes::read(path)?,
        };
        self.count += 1;
        self.sink.write_all(&FileReport::Entry(entry).encode())
    }

    pub fn stat(&mut self, path: &Path) -> io::Result<()> {
        self.entry(path, &path.symlink_metadata()?)
    }

    /// It follows no link below `folder`.
    pub fn list(&mut self, folder: &Path, depth: u32) -> Result<()> {
        let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        paths.sort();
        for path in paths {
            if self.count == MAX_LISTED {
                let why = format!("there are more than the limit of {MAX_LISTED} entries; list a part of them");
                return Err(Refusal::new(Code::LimitReached, why).into());
            }
            let metadata = match path.symlink_metadata() {
                // It has been removed meanwhile.
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                metadata => metadata?,
            };
            self.entry(&path, &metadata)?;
            if metadata.is_dir() && depth > 1 {
                self.list(&path, depth - 1)
                    .with_context(|| path.file_name().unwrap_or_default().display().to_string())?;
            }
        }
        Ok(())
    }
}
