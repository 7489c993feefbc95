//! Readers that a layer passes through.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read};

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

pub fn is_compressed(start: &[u8]) -> bool {
    matches!(start, [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..0x60, 0x2a, 0x4d, 0x18, ..])
}

/// Media types are often wrong, and `docker save` has none, so the first bytes decide.
pub fn decompressed<'a>(source: impl Read + Send + 'a) -> io::Result<Box<dyn Read + Send + 'a>> {
    let mut source = BufReader::with_capacity(256 << 10, source);
    Ok(match source.fill_buf()? {
        start if !is_compressed(start) => Box::new(source),
        [0x1f, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(source)),
        _ => Box::new(zstd::Decoder::with_buffer(source)?),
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
