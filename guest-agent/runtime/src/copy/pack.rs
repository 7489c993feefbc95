//! Reads a tree into a tar stream.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};

use super::error::{CopyError, at};

const BUFFER: usize = 128 << 10;
/// The most that a file may have which claims to be smaller than the buffer, as those of /proc and /sys do.
const MAX_UNSIZED: u64 = 32 << 20;

/// What the tree at `source` is called in its stream.
pub fn root_name(source: &Path) -> &OsStr {
    let contents_only = source.as_os_str().as_bytes().ends_with(b"/.");
    source.file_name().filter(|_| !contents_only).unwrap_or(OsStr::new("."))
}

/// The kernel makes up what is in these, and some of it cannot be read or has no end.
const KERNEL_FOLDERS: [&str; 2] = ["/proc", "/sys"];

/// Writes the tree at `source` to `sink`. Sockets, devices and what is in [`KERNEL_FOLDERS`] inside it are left out.
pub fn pack(source: &Path, mut sink: impl Write) -> Result<(), CopyError> {
    // Dropping a builder ends its archive, which would make a failed copy look whole.
    let mut archive = std::mem::ManuallyDrop::new(Builder::new(&mut sink));
    let mut linked = HashMap::<(u64, u64), PathBuf>::new();
    let mut pending = vec![(source.to_owned(), PathBuf::from(root_name(source)))];
    while let Some((path, name)) = pending.pop() {
        let metadata = fs::symlink_metadata(&path).map_err(at(&path))?;
        let mut header = Header::new_gnu();
        header.set_mode(metadata.mode() & 0o7777);
        header.set_mtime(metadata.mtime().max(0) as u64);
        header.set_uid(metadata.uid().into());
        header.set_gid(metadata.gid().into());
        header.set_size(0);
        let kind = metadata.file_type();
        if let Some(first) = linked.get(&(metadata.dev(), metadata.ino())) {
            header.set_entry_type(EntryType::Link);
            append_link(&mut archive, header, &name, first)?;
        } else if kind.is_symlink() {
            header.set_entry_type(EntryType::Symlink);
            append_link(&mut archive, header, &name, &fs::read_link(&path).map_err(at(&path))?)?;
        } else if kind.is_file() {
            append_file(&mut archive, header, &name, &path)?;
            if metadata.nlink() > 1 {
                linked.insert((metadata.dev(), metadata.ino()), name);
            }
        } else if kind.is_fifo() {
            header.set_entry_type(EntryType::Fifo);
            archive.append_data(&mut header, &name, io::empty())?;
        } else if kind.is_dir() {
            header.set_entry_type(EntryType::Directory);
            archive.append_data(&mut header, &name, io::empty())?;
            if path != source && KERNEL_FOLDERS.iter().any(|folder| path == Path::new(folder)) {
                continue;
            }
            for entry in fs::read_dir(&path).map_err(at(&path))? {
                let entry = entry.map_err(at(&path))?;
                pending.push((entry.path(), name.join(entry.file_name())));
            }
        } else if path == source {
            return Err(at(source)(io::Error::other(
                "a socket or a device is not copied; pipe it through `berth exec`",
            )));
        }
    }
    archive.finish()?;
    Ok(sink.flush()?)
}

/// A file that grows meanwhile is copied as long as it was, and one that shrinks fails the copy.
fn append_file(
    archive: &mut Builder<impl Write>,
    mut header: Header,
    name: &Path,
    path: &Path,
) -> Result<(), CopyError> {
    let file = File::open(path).map_err(at(path))?;
    let size = file.metadata().map_err(at(path))?.len();
    if size < BUFFER as u64 {
        let contents = read_unsized(file).map_err(at(path))?;
        header.set_size(contents.len() as u64);
        return Ok(archive.append_data(&mut header, name, &contents[..])?);
    }
    header.set_size(size);
    let mut contents = Exact { file: file.take(size), failed: false };
    match archive.append_data(&mut header, name, io::BufReader::with_capacity(BUFFER, &mut contents)) {
        Err(error) if contents.failed => Err(at(path)(error)),
        appended => Ok(appended?),
    }
}

fn read_unsized(file: File) -> io::Result<Vec<u8>> {
    let mut contents = Vec::with_capacity(BUFFER);
    if file.take(MAX_UNSIZED).read_to_end(&mut contents)? as u64 == MAX_UNSIZED {
        return Err(io::Error::other("it is far longer than its size says; pipe it through `berth exec`"));
    }
    Ok(contents)
}

/// Fails if the file ends before the size that its header has announced.
struct Exact {
    file: io::Take<File>,
    failed: bool,
}

impl Read for Exact {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = match self.file.read(buffer) {
            Ok(0) if self.file.limit() > 0 => Err(io::Error::other("it shrank while it was read; copy it again")),
            read => read,
        };
        self.failed = read.is_err();
        read
    }
}

/// `Builder::append_link` tidies the target, and a link's text must stay as it is.
fn append_link(archive: &mut Builder<impl Write>, mut header: Header, name: &Path, target: &Path) -> io::Result<()> {
    let target = target.as_os_str().as_bytes();
    if header.set_link_name_literal(target).is_err() {
        archive.append_pax_extensions([("linkpath", target)])?;
    }
    archive.append_data(&mut header, name, io::empty())
}
