//! One output stream of a process, addressed by byte offset.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};

/// Smaller writes are gathered, so that bookkeeping stays a small share of what is kept.
const GATHER: usize = 16 << 10;

#[derive(Debug, Default)]
pub struct OutputLog {
    /// Each with the offset of its first byte.
    chunks: VecDeque<(u64, Bytes)>,
    tail: Vec<u8>,
    start: u64,
    end: u64,
}

impl OutputLog {
    /// The offset of the oldest byte kept.
    pub fn start(&self) -> u64 {
        self.start
    }

    /// How many bytes were ever written.
    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn kept(&self) -> u64 {
        self.end - self.start
    }

    pub fn append(&mut self, mut data: Vec<u8>) {
        let len = data.len();
        if len >= GATHER {
            self.seal();
            data.shrink_to_fit();
            self.chunks.push_back((self.end, data.into()));
        } else {
            self.tail.extend_from_slice(&data);
        }
        self.end += len as u64;
        if self.tail.len() >= GATHER {
            self.seal();
        }
    }

    /// Some of the bytes in `from..to`, beginning with the first. The range must be kept and not empty.
    pub fn read(&self, from: u64, to: u64) -> Bytes {
        let tail_start = self.end - self.tail.len() as u64;
        if from >= tail_start {
            return Bytes::copy_from_slice(&self.tail[(from - tail_start) as usize..(to - tail_start) as usize]);
        }
        let (offset, chunk) = &self.chunks[self.chunks.partition_point(|(offset, _)| *offset <= from) - 1];
        chunk.slice((from - offset) as usize..chunk.len().min((to - offset) as usize))
    }

    /// Forgets everything before `offset`, and returns how many bytes that was.
    pub fn evict_to(&mut self, offset: u64) -> u64 {
        let offset = offset.clamp(self.start, self.end);
        if offset > self.end - self.tail.len() as u64 {
            self.seal();
        }
        while let Some((first, chunk)) = self.chunks.front_mut().filter(|(first, _)| *first < offset) {
            if *first + chunk.len() as u64 <= offset {
                self.chunks.pop_front();
            } else {
                chunk.advance((offset - *first) as usize);
                *first = offset;
            }
        }
        if self.chunks.is_empty() {
            self.chunks.shrink_to_fit();
        }
        offset - std::mem::replace(&mut self.start, offset)
    }

    fn seal(&mut self) {
        if !self.tail.is_empty() {
            let tail = std::mem::take(&mut self.tail).into_boxed_slice();
            self.chunks.push_back((self.end - tail.len() as u64, tail.into()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_is_kept_reads_back_as_written() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut log, mut model) = (OutputLog::default(), Vec::new());
        for _ in 0..300 {
            let limit = if random.bool() { 100 } else { 40_000 };
            let mut data = vec![0; random.usize(1..limit)];
            random.fill(&mut data);
            model.extend_from_slice(&data);
            log.append(data);
            if random.u8(..4) == 0 {
                log.evict_to(random.u64(log.start()..=log.end()));
            }
            let from = random.u64(log.start()..=log.end());
            let mut read = Vec::new();
            while from + (read.len() as u64) < log.end() {
                read.extend_from_slice(&log.read(from + read.len() as u64, log.end()));
            }
            assert!(read == model[from as usize..]);
        }
    }
}
