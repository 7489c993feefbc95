//! Writes an OCI layer: a tar stream in the PAX format, in which a whiteout stands for each deletion.
//!
//! The agent writes one from a sandbox's files, and the host from an image's disk. Paths have no leading slash.

use std::fs::{File, Metadata};
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use tar::{EntryType, Header};

/// A name that begins with this deletes the name that follows.
pub const WHITEOUT: &[u8] = b".wh.";
const BLOCK: u64 = 512;
const BUFFER: usize = 128 << 10;

/// The name and the value of an extended attribute.
pub type Xattr = (Vec<u8>, Vec<u8>);

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Attributes {
    /// Without the type's bits.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: i64,
    pub mtime_nanos: u32,
    pub xattrs: Vec<Xattr>,
}

impl Attributes {
    /// `found` is the metadata of `path`. No link is followed.
    pub fn read(path: &Path, found: &Metadata) -> io::Result<Self> {
        let mut xattrs = Vec::new();
        for name in xattr::list(path)? {
            if let Some(value) = xattr::get(path, &name)? {
                xattrs.push((name.into_vec(), value));
            }
        }
        xattrs.sort();
        Ok(Self {
            mode: found.mode() & 0o7777,
            uid: found.uid(),
            gid: found.gid(),
            mtime: found.mtime(),
            mtime_nanos: found.mtime_nsec() as u32,
            xattrs,
        })
    }
}

/// Anything but a regular file.
#[derive(Debug, Clone, Copy)]
pub enum Kind<'a> {
    Folder,
    Symlink(&'a [u8]),
    /// Another name for the earlier entry at this path.
    HardLink(&'a [u8]),
    CharDevice {
        major: u32,
        minor: u32,
    },
    BlockDevice {
        major: u32,
        minor: u32,
    },
    Fifo,
}

/// An entry's header, and the records for what does not fit into that.
struct Head {
    header: Header,
    records: Vec<u8>,
}

impl Head {
    fn new(path: &[u8], attributes: &Attributes, kind: EntryType) -> Self {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(attributes.mode);
        header.set_uid(attributes.uid.into());
        header.set_gid(attributes.gid.into());
        header.set_mtime(attributes.mtime.max(0) as u64);
        header.set_size(0);
        let fits = fill(&mut header.as_old_mut().name, path);
        let mut head = Self { header, records: Vec::new() };
        if !fits {
            head.record(b"path", path);
        }
        if attributes.mtime_nanos != 0 || attributes.mtime < 0 {
            head.record(b"mtime", format!("{}.{:09}", attributes.mtime, attributes.mtime_nanos).as_bytes());
        }
        for (name, value) in &attributes.xattrs {
            head.record(&[b"SCHILY.xattr.", &name[..]].concat(), value);
        }
        head
    }

    /// Each begins with its own length, which counts its own digits.
    fn record(&mut self, key: &[u8], value: &[u8]) {
        let rest = [b" ", key, b"=", value, b"\n"].concat();
        let mut len = rest.len();
        while len != rest.len() + len.to_string().len() {
            len += 1;
        }
        self.records.extend(len.to_string().bytes().chain(rest));
    }

    fn link_to(&mut self, target: &[u8]) {
        if !fill(&mut self.header.as_old_mut().linkname, target) {
            self.record(b"linkpath", target);
        }
    }
}

/// Tells whether all of `text` has fitted.
fn fill(field: &mut [u8], text: &[u8]) -> bool {
    let len = text.len().min(field.len());
    field[..len].copy_from_slice(&text[..len]);
    len == text.len()
}

/// Unlike `tar::Builder`, it does not end its stream when it is dropped, so a failed layer never looks whole.
pub struct LayerWriter<W> {
    sink: W,
    buffer: Vec<u8>,
}

impl<W: Write> LayerWriter<W> {
    pub fn new(sink: W) -> Self {
        Self { sink, buffer: vec![0; BUFFER] }
    }

    pub fn add(&mut self, path: &[u8], attributes: &Attributes, kind: Kind<'_>) -> io::Result<()> {
        let mut head = match kind {
            Kind::Folder => Head::new(&[path, b"/"].concat(), attributes, EntryType::Directory),
            Kind::Symlink(_) => Head::new(path, attributes, EntryType::Symlink),
            Kind::HardLink(_) => Head::new(path, attributes, EntryType::Link),
            Kind::CharDevice { .. } => Head::new(path, attributes, EntryType::Char),
            Kind::BlockDevice { .. } => Head::new(path, attributes, EntryType::Block),
            Kind::Fifo => Head::new(path, attributes, EntryType::Fifo),
        };
        match kind {
            Kind::Symlink(target) | Kind::HardLink(target) => head.link_to(target),
            Kind::CharDevice { major, minor } | Kind::BlockDevice { major, minor } => {
                head.header.set_device_major(major)?;
                head.header.set_device_minor(minor)?;
            }
            Kind::Folder | Kind::Fifo => {}
        }
        self.write_head(head, 0)
    }

    pub fn delete(&mut self, path: &[u8]) -> io::Result<()> {
        let name_at = path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
        let whiteout = [&path[..name_at], WHITEOUT, &path[name_at..]].concat();
        self.write_head(Head::new(&whiteout, &Attributes::default(), EntryType::Regular), 0)
    }

    /// `contents` must have `size` bytes.
    pub fn add_file(&mut self, path: &[u8], attributes: &Attributes, size: u64, contents: impl Read) -> io::Result<()> {
        self.write_head(Head::new(path, attributes, EntryType::Regular), size)?;
        if io::copy(&mut contents.take(size), &mut self.sink)? != size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.pad(size)
    }

    /// Writes only the `runs` of a file, in GNU's sparse format 1.0.
    pub fn add_sparse_file(
        &mut self,
        path: &[u8],
        attributes: &Attributes,
        file: &File,
        runs: &[Range<u64>],
    ) -> io::Result<()> {
        let size = file.metadata()?.len();
        let mut head = Head::new(path, attributes, EntryType::Regular);
        head.record(b"GNU.sparse.major", b"1");
        head.record(b"GNU.sparse.minor", b"0");
        head.record(b"GNU.sparse.name", path);
        head.record(b"GNU.sparse.realsize", size.to_string().as_bytes());

        let lines: String = runs.iter().map(|run| format!("{}\n{}\n", run.start, run.end - run.start)).collect();
        let mut map = format!("{}\n{lines}{size}\n0\n", runs.len() + 1).into_bytes();
        map.resize(map.len().next_multiple_of(BLOCK as usize), 0);
        let data: u64 = runs.iter().map(|run| run.end - run.start).sum();
        self.write_head(head, map.len() as u64 + data)?;
        self.sink.write_all(&map)?;
        for run in runs {
            for offset in run.clone().step_by(BUFFER) {
                let piece = &mut self.buffer[..(run.end - offset).min(BUFFER as u64) as usize];
                file.read_exact_at(piece, offset)?;
                self.sink.write_all(piece)?;
            }
        }
        self.pad(data)
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.sink.write_all(&[0; 2 * BLOCK as usize])?;
        self.sink.flush()?;
        Ok(self.sink)
    }

    fn write_head(&mut self, Head { header, records }: Head, size: u64) -> io::Result<()> {
        if !records.is_empty() {
            let extension = Head::new(b"PaxHeader", &Attributes::default(), EntryType::XHeader);
            self.write_header(extension.header, records.len() as u64)?;
            self.sink.write_all(&records)?;
            self.pad(records.len() as u64)?;
        }
        self.write_header(header, size)
    }

    fn write_header(&mut self, mut header: Header, size: u64) -> io::Result<()> {
        header.set_size(size);
        header.set_cksum();
        self.sink.write_all(header.as_bytes())
    }

    fn pad(&mut self, written: u64) -> io::Result<()> {
        self.sink.write_all(&[0; BLOCK as usize][..(written.next_multiple_of(BLOCK) - written) as usize])
    }
}
