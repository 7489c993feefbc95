//! Makes an image of a folder, such as the root that containerd has mounted.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use berth_runtime::layer::{Attributes, Kind, LayerWriter};

use super::{Image, RecordFile, Store};
use crate::configuration::Configuration;
use crate::digest::Digest;
use crate::error::{Error, at};
use crate::layers::Builder;
use crate::reference::Reference;

impl Store {
    /// The name must stand for these files alone, and nothing may change them meanwhile. No link is followed.
    #[doc(hidden)]
    pub fn import_folder(&self, name: &Reference, folder: &Path) -> Result<Image, Error> {
        let disk = Digest::of(format!("folder {name}").as_bytes());
        let file = RecordFile::new(name.to_string(), disk.clone(), disk, Configuration::default());
        self.build(file, |builder| add_folder(builder, folder))
    }
}

fn add_folder(builder: &mut Builder<'_>, folder: &Path) -> Result<(), Error> {
    let (source, sink) = io::pipe().map_err(Error::Write)?;
    std::thread::scope(|scope| {
        let packing = scope.spawn(|| pack(folder, BufWriter::new(sink)));
        let added = builder.add(source);
        match packing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
            Err((_, error)) if error.kind() == io::ErrorKind::BrokenPipe && added.is_err() => added,
            Err((path, error)) => Err(at(&path)(error)),
            Ok(()) => added,
        }
    })
}

/// A failure comes with its path.
fn pack(root: &Path, sink: impl Write) -> Result<(), (PathBuf, io::Error)> {
    let mut packer = Packer { layer: LayerWriter::new(sink), first_names: HashMap::new() };
    let mut pending = vec![PathBuf::from(".")];
    while let Some(path) = pending.pop() {
        let children = packer.add(&root.join(&path), &path).map_err(|error| (root.join(&path), error))?;
        pending.extend(children);
    }
    packer.layer.finish().map(drop).map_err(|error| (root.into(), error))
}

struct Packer<W> {
    layer: LayerWriter<W>,
    /// Of the files that have several, by device and inode.
    first_names: HashMap<(u64, u64), Vec<u8>>,
}

impl<W: Write> Packer<W> {
    /// Returns what is in a folder.
    fn add(&mut self, source: &Path, path: &Path) -> io::Result<Vec<PathBuf>> {
        let found = source.symlink_metadata()?;
        let (name, attributes, kind) = (path.as_os_str().as_bytes(), attributes(source, &found)?, found.file_type());
        if kind.is_dir() {
            self.layer.add(name, &attributes, Kind::Folder)?;
            return source.read_dir()?.map(|entry| Ok(path.join(entry?.file_name()))).collect();
        }
        let (major, minor) = (libc::major(found.rdev()), libc::minor(found.rdev()));
        if let Some(first) = self.first_names.get(&(found.dev(), found.ino())) {
            self.layer.add(name, &attributes, Kind::HardLink(first))?;
        } else if kind.is_file() {
            self.layer.add_file(name, &attributes, found.len(), File::open(source)?)?;
            if found.nlink() > 1 {
                self.first_names.insert((found.dev(), found.ino()), name.into());
            }
        } else if kind.is_symlink() {
            self.layer.add(name, &attributes, Kind::Symlink(fs::read_link(source)?.as_os_str().as_bytes()))?;
        } else if kind.is_char_device() {
            self.layer.add(name, &attributes, Kind::CharDevice { major, minor })?;
        } else if kind.is_block_device() {
            self.layer.add(name, &attributes, Kind::BlockDevice { major, minor })?;
        } else if kind.is_fifo() {
            self.layer.add(name, &attributes, Kind::Fifo)?;
        }
        // A socket means nothing without its process, and no layer has one.
        Ok(Vec::new())
    }
}

fn attributes(path: &Path, found: &Metadata) -> io::Result<Attributes> {
    let mut attributes = Attributes::read(path, found)?;
    // The label is the host's.
    attributes.xattrs.retain(|(name, _)| name != b"security.selinux");
    Ok(attributes)
}
