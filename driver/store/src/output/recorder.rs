//! Writes one stream to two files in turn, so that between one and two times the promised amount is kept.

use std::fs::File;
use std::io::Write;

use berth_model::{Result, Stream, at};
use berth_protocol::KEPT_PER_STREAM;

use super::segments;
use crate::files;
use crate::sandbox::SandboxFolder;

#[derive(Debug)]
pub struct Recorder {
    folder: SandboxFolder,
    stream: Stream,
    offset: u64,
    /// `None` at first, and after a failed write.
    current: Option<OpenSegment>,
}

#[derive(Debug)]
struct OpenSegment {
    start: u64,
    file: File,
}

impl Recorder {
    pub fn new(folder: SandboxFolder, stream: Stream, offset: u64) -> Self {
        Self { folder, stream, offset, current: None }
    }

    /// After a failure it goes on with the next bytes and keeps nothing older, because what is kept must have no gap.
    pub fn append(&mut self, data: &[u8]) -> Result {
        let offset = self.offset;
        // The guest chose the first offset, so it may be anything.
        self.offset = offset.wrapping_add(data.len() as u64);
        let mut segment = match self.current.take() {
            Some(current) if offset.wrapping_sub(current.start) < KEPT_PER_STREAM => current,
            full => self.begin_segment(offset, full.map(|full| full.start))?,
        };
        segment.file.write_all(data).map_err(at(self.folder.path()))?;
        self.current = Some(segment);
        Ok(())
    }

    /// Removes every older segment but the one that starts at `previous`.
    fn begin_segment(&self, start: u64, previous: Option<u64>) -> Result<OpenSegment> {
        for segment in segments::list(&self.folder, self.stream)? {
            if Some(segment.start) != previous {
                files::remove(&segment.path)?;
            }
        }
        let path = segments::path(&self.folder, self.stream, start);
        Ok(OpenSegment { start, file: files::private().open(&path).map_err(at(&path))? })
    }
}
