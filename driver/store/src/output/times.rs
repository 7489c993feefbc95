//! When output reached the host. Each segment has a file of marks: an offset, and the time of the bytes from there on.

use std::io::Write;
use std::path::Path;
use std::time::{Duration, SystemTime};

use berth_model::{Offsets, ProcessId, Result, Stream, at};
use berth_protocol::PerStream;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::segments::{self, Segment};
use crate::files;

const RESOLUTION: Duration = Duration::from_millis(10);
/// Past this many, a segment's marks take no more room than its bytes.
const FREE_MARKS: u64 = 1024;

#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Mark {
    offset: U64,
    /// Since the epoch.
    micros: U64,
}

/// Writes the marks of the segment that is growing.
#[derive(Debug, Default)]
pub(super) struct Marker {
    count: u64,
    last: Option<SystemTime>,
}

impl Marker {
    /// The bytes from `offset` on have arrived at `now`.
    pub fn note(&mut self, root: &Path, segment: &Segment, offset: u64, now: SystemTime) -> Result {
        let path = segment.times_path(root);
        if offset == segment.start {
            *self = Self::default();
            files::make_folder(&segments::times_folder(root))?;
            files::remove(&path)?;
        }
        let is_recent = self.last.is_some_and(|last| now.duration_since(last).is_ok_and(|since| since < RESOLUTION));
        if is_recent || self.count >= FREE_MARKS + (offset - segment.start) / size_of::<Mark>() as u64 {
            return Ok(());
        }
        let micros = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
        let mark = Mark { offset: offset.into(), micros: micros.into() };
        files::private()
            .append(true)
            .open(&path)
            .and_then(|mut file| file.write_all(mark.as_bytes()))
            .map_err(at(&path))?;
        *self = Self { count: self.count + 1, last: Some(now) };
        Ok(())
    }
}

/// The times of what the host has of one process's output.
#[derive(Debug, Default)]
pub struct Times {
    marks: PerStream<Vec<Mark>>,
    end: Offsets,
}

impl Times {
    /// `root` is the sandbox's folder.
    pub fn read(root: &Path, id: &ProcessId) -> Result<Self> {
        let mut times = Self::default();
        for segment in segments::list(&segments::folder(root, id))?.iter().filter(|segment| segment.id == *id) {
            let path = segment.path(root);
            let Some(file) = files::if_present(&path, path.metadata())? else { continue };
            times.end[segment.stream] = segment.start.saturating_add(file.len());
            let marks = files::read(&segment.times_path(root))?.unwrap_or_default();
            times.marks[segment.stream].extend(marks.chunks(size_of::<Mark>()).flat_map(Mark::read_from_bytes));
        }
        Ok(times)
    }

    pub fn is_empty(&self) -> bool {
        self.marks.stdout.is_empty() && self.marks.stderr.is_empty()
    }

    /// `None` for a byte that the host did not have yet.
    pub fn of(&self, stream: Stream, offset: u64) -> Option<SystemTime> {
        let marks = &self.marks[stream];
        let index = marks.partition_point(|mark| mark.offset.get() <= offset).saturating_sub(1);
        let mark = marks.get(index).filter(|_| offset < self.end[stream])?;
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_micros(mark.micros.get()))
    }
}
