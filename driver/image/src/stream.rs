//! Readers that a layer passes through.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read, Write};

use ring::digest::{Context, SHA256};

use crate::digest::Digest;

/// Shows every byte to `watch`, which may fail the read.
pub struct Watched<R, F>(pub R, pub F);

impl<R: Read, F: FnMut(&[u8]) -> io::Result<()>> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1(&buffer[..count]).map(|()| count)
    }
}

/// Takes `count` out of an allowance, and tells whether it sufficed.
pub fn spend(allowance: &Cell<u64>, count: u64) -> bool {
    allowance.get().checked_sub(count).map(|left| allowance.set(left)).is_some()
}

pub struct Hashed<R>(R, Option<Context>);

impl<R> Hashed<R> {
    pub fn new(source: R, wanted: bool) -> Self {
        Self(source, wanted.then(|| Context::new(&SHA256)))
    }

    pub fn digest(self) -> Option<Digest> {
        self.1.map(|sum| sum.finish().into())
    }
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.iter_mut().for_each(|sum| sum.update(&buffer[..count]));
        Ok(count)
    }
}

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.0.write(bytes)?;
        self.1.iter_mut().for_each(|sum| sum.update(&bytes[..count]));
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// How many of its first bytes tell a file's compression.
pub const MAGIC_LEN: usize = 10;
/// Twice what `xz -9` needs.
const MAX_XZ_MEMORY_KIB: u32 = 130 << 10;

pub enum Compression {
    Gzip,
    Zstd,
    Xz,
    Bzip2,
}

/// Media types are often wrong, and `docker save` has none, so the first bytes decide.
pub fn compression(start: &[u8]) -> Option<Compression> {
    match start {
        [0x1f, 0x8b, ..] => Some(Compression::Gzip),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..0x60, 0x2a, 0x4d, 0x18, ..] => Some(Compression::Zstd),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Compression::Xz),
        // With the start of its first block, because a tar file may begin with any name.
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y', ..] => Some(Compression::Bzip2),
        _ => None,
    }
}

/// `source` may be plain, gzip, zstd, xz or bzip2.
pub fn decompressed<'a>(mut source: impl Read + Send + 'a) -> io::Result<Box<dyn Read + Send + 'a>> {
    let mut start = Vec::new();
    source.by_ref().take(MAGIC_LEN as u64).read_to_end(&mut start)?;
    let kind = compression(&start);
    let source = BufReader::with_capacity(256 << 10, io::Cursor::new(start).chain(source));
    Ok(match kind {
        None => Box::new(source),
        Some(Compression::Gzip) => Box::new(flate2::bufread::MultiGzDecoder::new(source)),
        Some(Compression::Zstd) => Box::new(zstd::Decoder::with_buffer(source)?),
        Some(Compression::Xz) => Box::new(lzma_rust2::XzReader::new_mem_limit(source, true, MAX_XZ_MEMORY_KIB)),
        Some(Compression::Bzip2) => Box::new(bzip2::bufread::MultiBzDecoder::new(source)),
    })
}

/// Reads `source` on another thread, a few chunks ahead of `consume`.
pub fn read_ahead<T>(mut source: impl Read + Send, consume: impl FnOnce(&mut dyn Read) -> T) -> T {
    struct Chunks(std::sync::mpsc::Receiver<io::Result<Vec<u8>>>, io::Cursor<Vec<u8>>);

    impl Read for Chunks {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            if self.1.fill_buf()?.is_empty() {
                self.1 = io::Cursor::new(self.0.recv().unwrap_or(Ok(Vec::new()))?);
            }
            self.1.read(buffer)
        }
    }

    const CHUNK: usize = 512 << 10;
    let (sender, receiver) = std::sync::mpsc::sync_channel(8);
    std::thread::scope(|scope| {
        scope.spawn(move || {
            loop {
                let mut chunk = Vec::with_capacity(CHUNK);
                let read = source.by_ref().take(CHUNK as u64).read_to_end(&mut chunk);
                let more = read.as_ref().is_ok_and(|count| *count > 0);
                if sender.send(read.map(|_| chunk)).is_err() || !more {
                    return;
                }
            }
        });
        consume(&mut Chunks(receiver, io::Cursor::default()))
    })
}
