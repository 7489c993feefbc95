//! Layers to one disk. Tar streams go in, bottom layer first; nothing is unpacked on the host.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Read};

use tar::EntryType;

use crate::erofs::{self, MAX_XATTRS, Reader, Writer};
pub use crate::error::MAX_ENTRIES;
use crate::error::{Error, malformed};
use crate::stream::{Watched, spend};
use crate::tree::{Content, Meta, Node, ROOT, Tree, names};

/// What names, link targets and attributes may take in memory together.
const MAX_METADATA: u64 = 512 << 20;
/// What one entry's headers may take.
const MAX_HEADERS: usize = 1 << 20;
/// Names that may be looked at in all, which is 25 for each entry.
const MAX_STEPS: u64 = 100_000_000;
pub(crate) const MAX_PATH: usize = 4096;
/// With its holes. A disk has room for twice that.
const MAX_FILE: u64 = 8 << 40;

pub struct Builder<'f> {
    tree: Tree,
    writer: Writer<'f>,
    max_bytes: u64,
    bytes_left: Cell<u64>,
    metadata_left: Cell<u64>,
    charges_holes: bool,
    chunk: Vec<u8>,
}

type Extensions = HashMap<Vec<u8>, Vec<u8>>;

impl<'f> Builder<'f> {
    /// `max_bytes` limits what the layers unpack to.
    pub fn new(disk: &'f File, max_bytes: u64) -> Self {
        Self::with(Tree::default(), Writer::new(disk, None), max_bytes)
    }

    /// `disk` gets only what the layers change of `base`.
    pub(crate) fn on_top(base: Reader, disk: &'f File, max_bytes: u64) -> io::Result<Self> {
        Ok(Self::with(base.tree()?, Writer::new(disk, Some(base)), max_bytes).with_free_holes())
    }

    /// For a commit: the holes of sparse files take neither room nor time.
    pub(crate) fn with_free_holes(self) -> Self {
        Self { charges_holes: false, ..self }
    }

    fn with(tree: Tree, writer: Writer<'f>, max_bytes: u64) -> Self {
        let (bytes_left, metadata_left) = (max_bytes.into(), MAX_METADATA.into());
        Self { tree, writer, max_bytes, bytes_left, metadata_left, charges_holes: true, chunk: vec![0; 256 << 10] }
    }

    /// Applies one uncompressed layer, and reads it to its end.
    pub fn add(&mut self, layer: impl Read) -> Result<(), Error> {
        self.tree.layer += 1;
        // What is read between two entries' contents: padding, and then the headers of the second.
        let headers = RefCell::new(Some(Vec::new()));
        let ended = Cell::new(false);
        let keep = |bytes: &[u8]| {
            ended.set(bytes.is_empty());
            headers.borrow_mut().as_mut().map_or(Ok(()), |headers| {
                headers.extend_from_slice(bytes);
                if headers.len() > MAX_HEADERS {
                    Err(io::Error::other("an entry's headers exceed 1 MiB"))
                } else {
                    Ok(())
                }
            })
        };
        let mut archive = tar::Archive::new(Watched(layer, keep));
        for entry in archive.entries().map_err(Error::Layer)? {
            let read = headers.take().unwrap_or_default();
            let mut entry = match entry {
                // `umoci insert` ends a layer with its last file's last byte, unpadded, and Docker takes that.
                Err(_) if read.is_empty() && ended.get() => break,
                entry => entry.map_err(Error::Layer)?,
            };
            self.charge(entry.size().saturating_add(read.len() as u64))?;
            let known = self.tree.nodes.len();
            self.apply(&mut entry, &extensions(&read))?;
            self.charge_nodes(known)?;
            io::copy(&mut entry, &mut io::sink()).map_err(Error::Layer)?;
            headers.replace(Some(Vec::new()));
        }
        io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop).map_err(Error::Layer)
    }

    /// The text of a small file in the tree so far; empty if there is none.
    pub fn text(&mut self, path: &str) -> Result<String, Error> {
        let node = self.tree.walk(&names(path.as_bytes()), false).ok().flatten();
        let Some(&Content::File { block, size: size @ ..=0x4_0000 }) = node.map(|node| &self.tree.nodes[node].content)
        else {
            return Ok(String::new());
        };
        Ok(String::from_utf8_lossy(&self.writer.read_back(block, size as usize).map_err(Error::Write)?).into())
    }

    /// For [`Record::accounts`](crate::Record::accounts).
    pub(crate) fn accounts(&mut self) -> Result<[String; 2], Error> {
        Ok([self.text("/etc/passwd")?, self.text("/etc/group")?])
    }

    pub fn finish(self, uuid: [u8; 16]) -> Result<(), Error> {
        self.writer.finish(&self.tree, uuid).map_err(Error::Write)
    }

    fn charge(&self, bytes: u64) -> Result<(), Error> {
        if spend(&self.bytes_left, bytes) { Ok(()) } else { Err(Error::TooLarge(self.max_bytes)) }
    }

    /// Each new node takes memory and about a block of the disk, also a folder that a path merely implied.
    fn charge_nodes(&self, known: usize) -> Result<(), Error> {
        let new = &self.tree.nodes[known..];
        let folders = new.iter().filter(|node| matches!(node.content, Content::Folder(_))).count() as u64;
        if self.tree.steps > MAX_STEPS || !spend(&self.metadata_left, folders * 512) {
            return Err(Error::TooManyEntries);
        }
        self.charge(new.len() as u64 * 4096)
    }

    fn apply(&mut self, entry: &mut tar::Entry<impl Read>, extensions: &Extensions) -> Result<(), Error> {
        let kind = entry.header().entry_type();
        if kind == EntryType::XGlobalHeader {
            return Ok(());
        }
        let named = |key: &str| extensions.get(key.as_bytes()).cloned();
        let path = named("GNU.sparse.name").or(named("path")).unwrap_or_else(|| entry.path_bytes().into());
        let target = named("linkpath").unwrap_or_else(|| entry.link_name_bytes().unwrap_or_default().into());
        let mut meta = meta(entry.header(), extensions)?;
        if path.len() > MAX_PATH || target.len() >= MAX_PATH {
            return Err(malformed(format!("a path is longer than {MAX_PATH} bytes")));
        }
        let path = names(&path);
        let Some((name, way)) = path.split_last() else {
            self.tree.nodes[ROOT].meta = Meta { mode: meta.mode | libc::S_IFDIR, ..meta };
            return Ok(());
        };
        if self.tree.nodes.len() > MAX_ENTRIES
            || !spend(&self.metadata_left, (64 + name.len() + target.len() + meta.xattrs.len()) as u64)
        {
            return Err(Error::TooManyEntries);
        }
        // AUFS kept its own bookkeeping in folders with such names.
        if way.iter().any(|name| name.starts_with(b".wh.")) {
            return Ok(());
        }
        if let Some(hidden) = name.strip_prefix(b".wh.") {
            let opaque = hidden == b".wh..opq";
            self.tree
                .walk(way, opaque)?
                .into_iter()
                .for_each(|folder| self.tree.hide(folder, (!opaque).then_some(hidden)));
            return Ok(());
        }
        let folder = self.tree.walk(way, true)?.unwrap_or(ROOT);
        let device = || {
            let (major, minor) =
                (entry.header().device_major()?.unwrap_or(0), entry.header().device_minor()?.unwrap_or(0));
            Ok(Content::Special(minor & 0xff | (major & 0xfff) << 8 | (minor & 0xf_ff00) << 12))
        };
        let (type_bits, content) = match kind {
            EntryType::Link => {
                let linked = self.linked(&target)?;
                return self.tree.link(folder, name, linked).map(drop);
            }
            EntryType::Directory => (libc::S_IFDIR, Content::Folder(BTreeMap::new())),
            EntryType::Symlink => (libc::S_IFLNK, Content::Symlink(target.into())),
            EntryType::Char => (libc::S_IFCHR, device().map_err(Error::Layer)?),
            EntryType::Block => (libc::S_IFBLK, device().map_err(Error::Layer)?),
            EntryType::Fifo => (libc::S_IFIFO, Content::Special(0)),
            _ => (libc::S_IFREG, self.write_file(entry, extensions)?),
        };
        meta.mode = type_bits | if kind.is_symlink() { 0o777 } else { meta.mode };
        self.tree.add(folder, name, Node { meta, content }).map(drop)
    }

    fn linked(&mut self, target: &[u8]) -> Result<usize, Error> {
        let path = names(target);
        let folder = self.tree.walk(&path[..path.len().saturating_sub(1)], false)?;
        let node = folder.zip(path.last()).and_then(|(folder, name)| self.tree.child(folder, name));
        let file = node.filter(|node| self.tree.entries(*node).is_none());
        file.ok_or_else(|| {
            malformed(format!("a hard link leads to {:?}, which is no file", String::from_utf8_lossy(target)))
        })
    }

    fn write_file(&mut self, entry: &mut tar::Entry<impl Read>, extensions: &Extensions) -> Result<Content, Error> {
        let block = self.writer.next_block().map_err(Error::Write)?;
        let sparse = number(extensions, "GNU.sparse.realsize").or(number(extensions, "GNU.sparse.size"));
        let (size, runs) = match sparse {
            Some(size) if size > MAX_FILE => return Err(Error::TooLarge(MAX_FILE)),
            Some(size) => {
                self.charge(if self.charges_holes { size } else { 0 })?;
                (size, sparse_map(entry, extensions)?)
            }
            None => (entry.size(), vec![0, entry.size()]),
        };
        let mut done = 0;
        for &[offset, len] in runs.as_chunks().0.iter().chain([&[size, 0]]) {
            let end = offset.checked_add(len).filter(|end| done <= offset && *end <= size);
            let end = end.ok_or_else(|| malformed("a sparse file's map is out of order"))?;
            self.writer.skip(offset - done).map_err(Error::Write)?;
            self.copy(entry, len)?;
            done = end;
        }
        Ok(Content::File { block, size })
    }

    fn copy(&mut self, source: &mut impl Read, mut count: u64) -> Result<(), Error> {
        while count > 0 {
            let step = count.min(self.chunk.len() as u64) as usize;
            source.read_exact(&mut self.chunk[..step]).map_err(Error::Layer)?;
            self.writer.write(&self.chunk[..step]).map_err(Error::Write)?;
            count -= step as u64;
        }
        Ok(())
    }
}

/// An entry's PAX records. The tar crate splits them at each newline, which loses binary values such as file capabilities.
fn extensions(headers: &[u8]) -> Extensions {
    let (mut blocks, mut records) = (&headers[headers.len() % 512..], &[][..]);
    while let Some((block, rest)) = blocks.split_at_checked(512) {
        let header = tar::Header::from_byte_slice(block);
        let size = header.entry_size().unwrap_or(0).min(rest.len() as u64) as usize;
        if header.entry_type().is_pax_local_extensions() {
            records = &rest[..size];
        }
        blocks = &rest[size.next_multiple_of(512)..];
    }
    // Each is its own length, a space, `key=value` and a newline.
    let next = || {
        let space = records.iter().position(|byte| *byte == b' ')?;
        let len: usize = str::from_utf8(&records[..space]).ok()?.parse().ok()?;
        let pair = records.split_off(..len)?.get(space + 1..len.checked_sub(1)?)?;
        let (key, value) = pair.split_at(pair.iter().position(|byte| *byte == b'=')?);
        Some((key.into(), value[1..].into()))
    };
    std::iter::from_fn(next).collect()
}

fn number<T: std::str::FromStr>(extensions: &Extensions, key: &str) -> Option<T> {
    str::from_utf8(extensions.get(key.as_bytes())?).ok()?.parse().ok()
}

fn meta(header: &tar::Header, extensions: &Extensions) -> Result<Meta, Error> {
    let mut xattrs: Vec<_> =
        extensions.iter().filter_map(|(key, value)| erofs::xattr(key.strip_prefix(b"SCHILY.xattr.")?, value)).collect();
    xattrs.sort();
    let xattrs = Some(xattrs.concat()).filter(|all| all.len() <= MAX_XATTRS);
    let precise = number::<String>(extensions, "mtime").and_then(|text| {
        let (seconds, fraction) = text.split_once('.').unwrap_or((&text, ""));
        Some((seconds.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?))
    });
    let (mtime, mtime_nanos) = precise.unwrap_or((header.mtime().unwrap_or(0) as i64, 0));
    Ok(Meta {
        mode: header.mode().map_err(Error::Layer)? & 0o7777,
        uid: number(extensions, "uid").unwrap_or(header.uid().unwrap_or(0) as u32),
        gid: number(extensions, "gid").unwrap_or(header.gid().unwrap_or(0) as u32),
        mtime,
        mtime_nanos,
        xattrs: xattrs.ok_or_else(|| malformed("a file's extended attributes exceed 128 KiB"))?.into(),
    })
}

/// Offsets and lengths in turn. GNU's format 0.1 has them in a record, and 1.0 in lines before the data.
fn sparse_map(entry: &mut impl Read, extensions: &Extensions) -> Result<Vec<u64>, Error> {
    let bad = || malformed("a sparse file's map is unreadable");
    let numbers = |text: &[u8], separator| {
        String::from_utf8_lossy(text).split(separator).map_while(|word| word.parse().ok()).collect::<Vec<u64>>()
    };
    if let Some(map) = extensions.get(&b"GNU.sparse.map"[..]) {
        return Ok(numbers(map, ','));
    }
    let (mut text, mut lines) = (Vec::new(), 0);
    while text.len() < 16 << 20 && extensions.contains_key(&b"GNU.sparse.major"[..]) {
        let mut block = [0; 512];
        entry.read_exact(&mut block).map_err(Error::Layer)?;
        lines += block.iter().filter(|byte| **byte == b'\n').count() as u64;
        text.extend(block);
        let runs = *numbers(&text[..32], '\n').first().ok_or_else(bad)?;
        if lines > runs.saturating_mul(2) {
            return numbers(&text, '\n').get(1..=runs as usize * 2).map(Into::into).ok_or_else(bad);
        }
    }
    Err(bad())
}
