//! Writes the output of a sandbox's processes, and keeps it within one cap.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use berth_model::{ProcessId, Result, Stream, at};
use berth_protocol::PerStream;

use super::segments::{self, Segment};
use super::times::Marker;
use crate::files;

/// Output is dropped a segment at a time.
const SEGMENTS_IN_CAP: u64 = 16;
const SMALL_SEGMENT: u64 = 64 << 10;

/// What is kept of one stream.
#[derive(Debug, Default)]
struct Kept {
    /// Oldest first.
    segments: VecDeque<Range<u64>>,
    /// Whether the last segment may grow. A snapshot may share any other file.
    is_open: bool,
    /// Counts in writes to any stream.
    written_at: u64,
    marker: Marker,
}

impl Kept {
    fn range(&self) -> Option<Range<u64>> {
        Some(self.segments.front()?.start..self.segments.back()?.end)
    }

    fn bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.end - segment.start).sum()
    }
}

#[derive(Debug)]
pub struct OutputWriter {
    root: PathBuf,
    cap: u64,
    processes: HashMap<ProcessId, PerStream<Kept>>,
    total: u64,
    writes: u64,
}

impl OutputWriter {
    /// `root` is the sandbox's folder.
    pub fn new(root: PathBuf, cap: u64) -> Self {
        Self { root, cap, processes: HashMap::new(), total: 0, writes: 0 }
    }

    /// Takes in what earlier generations have left.
    pub fn load(&mut self) -> Result {
        let mut found = Vec::new();
        for segment in segments::list_all(&self.root)? {
            let path = segment.path(&self.root);
            let Some(file) = files::if_present(&path, path.metadata())? else { continue };
            found.push((file.modified()?, segment.id.clone(), segment.stream));
            self.total += file.len();
            self.stream(&segment.id, segment.stream)
                .segments
                .push_back(segment.start..segment.start.saturating_add(file.len()));
        }
        found.sort_by_key(|(modified, ..)| *modified);
        for (_, id, stream) in found {
            self.touch(&id, stream);
        }
        Ok(())
    }

    /// Replaces the files with those of a snapshot. It comes before [`OutputWriter::load`].
    pub fn restore(&self, snapshot: &Path) -> Result {
        for segment in segments::list_all(&self.root)? {
            segment.remove(&self.root)?;
        }
        link_all(snapshot, &self.root)
    }

    /// Shares the files with a snapshot.
    pub fn save(&mut self, snapshot: &Path) -> Result {
        for streams in self.processes.values_mut() {
            streams.stdout.is_open = false;
            streams.stderr.is_open = false;
        }
        link_all(&self.root, snapshot)
    }

    pub fn range(&self, id: &ProcessId, stream: Stream) -> Option<Range<u64>> {
        self.processes.get(id)?[stream].range()
    }

    pub fn forget(&mut self, id: &ProcessId) -> Result {
        for stream in Stream::BOTH {
            self.drop_stream(id, stream)?;
        }
        self.processes.remove(id);
        Ok(())
    }

    /// Stores the bytes at `offset` of a stream, but for those that it has already. So it may be called again after a
    /// failure.
    pub fn write(&mut self, id: &ProcessId, stream: Stream, offset: u64, data: &[u8]) -> Result {
        // The guest chose the offset, so it may be anything.
        let end = offset.checked_add(data.len() as u64).ok_or(io::Error::from(io::ErrorKind::InvalidInput))?;
        let mut next = offset.max(end.saturating_sub(self.cap));
        match self.range(id, stream) {
            Some(kept) if kept.end >= next => next = kept.end,
            // What is kept must have no gap.
            _ => self.drop_stream(id, stream)?,
        }
        while next < end {
            next += self.write_some(id, stream, next, &data[(next - offset) as usize..])?;
        }
        self.touch(id, stream);
        while self.total > self.cap
            && let Some((id, stream)) = self.next_to_drop()
        {
            self.drop_segment(&id, stream)?;
        }
        Ok(())
    }

    /// Returns how much has fitted into one segment.
    fn write_some(&mut self, id: &ProcessId, stream: Stream, offset: u64, data: &[u8]) -> Result<u64> {
        let segment_size = (self.cap / SEGMENTS_IN_CAP).max(SMALL_SEGMENT.min(self.cap.div_ceil(2)));
        let kept = self.stream(id, stream);
        let open = kept.segments.back().filter(|last| kept.is_open && last.end - last.start < segment_size);
        let start = open.map_or(offset, |last| last.start);
        let count = (segment_size - (offset - start)).min(data.len() as u64);
        let segment = Segment { id: id.clone(), stream, start };
        let root = self.root.clone();
        self.stream(id, stream).marker.note(&root, &segment, offset, SystemTime::now())?;
        let path = segment.path(&root);
        if start == offset {
            files::make_folder(&segments::folder(&self.root, id))?;
            files::remove(&path)?;
        }
        let file = files::private().open(&path).map_err(at(&path))?;
        file.write_all_at(&data[..count as usize], offset - start).map_err(at(&path))?;

        let kept = self.stream(id, stream);
        kept.segments.retain(|segment| segment.start != start);
        kept.segments.push_back(start..offset + count);
        kept.is_open = true;
        self.total += count;
        Ok(count)
    }

    /// A stream that has more than half of the cap pays for itself. Otherwise the one that has been quiet longest does.
    fn next_to_drop(&self) -> Option<(ProcessId, Stream)> {
        let all = self.processes.iter().flat_map(|(id, kept)| Stream::BOTH.map(|stream| (id, stream, &kept[stream])));
        let is_greedy = |kept: &Kept| kept.segments.len() > 1 && kept.bytes() > self.cap / 2;
        let stored = all.filter(|(.., kept)| !kept.segments.is_empty());
        let (id, stream, _) = stored.min_by_key(|(.., kept)| (!is_greedy(kept), kept.written_at))?;
        Some((id.clone(), stream))
    }

    fn drop_stream(&mut self, id: &ProcessId, stream: Stream) -> Result {
        while self.range(id, stream).is_some() {
            self.drop_segment(id, stream)?;
        }
        Ok(())
    }

    fn drop_segment(&mut self, id: &ProcessId, stream: Stream) -> Result {
        let Some(oldest) = self.stream(id, stream).segments.pop_front() else { return Ok(()) };
        self.total = self.total.saturating_sub(oldest.end - oldest.start);
        Segment { id: id.clone(), stream, start: oldest.start }.remove(&self.root)
    }

    fn touch(&mut self, id: &ProcessId, stream: Stream) {
        self.writes += 1;
        self.stream(id, stream).written_at = self.writes;
    }

    fn stream(&mut self, id: &ProcessId, stream: Stream) -> &mut Kept {
        &mut self.processes.entry(id.clone()).or_default()[stream]
    }
}

fn link_all(from: &Path, to: &Path) -> Result {
    for segment in segments::list_all(from)? {
        files::make_folder(&segments::folder(to, &segment.id))?;
        fs::hard_link(segment.path(from), segment.path(to)).map_err(at(segment.path(to)))?;
        files::make_folder(&segments::times_folder(to))?;
        files::if_present(&segment.times_path(to), fs::hard_link(segment.times_path(from), segment.times_path(to)))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use berth_model::Offsets;
    use berth_protocol::Frame;

    use super::*;
    use crate::output::StoredOutput;

    const CAP: u64 = 1 << 20;

    fn bytes(range: Range<u64>) -> Vec<u8> {
        range.map(|offset| (offset % 251) as u8).collect()
    }

    fn write(writer: &mut OutputWriter, id: &str, range: Range<u64>) {
        for start in range.clone().step_by(50_000) {
            writer
                .write(&id.parse().unwrap(), Stream::Stdout, start, &bytes(start..range.end.min(start + 50_000)))
                .unwrap();
        }
    }

    /// What is on the disk, after checking that it is what was written.
    fn stored(root: &Path, id: &str) -> Range<u64> {
        let stored = StoredOutput::open(root, &id.parse().unwrap(), Offsets::default()).unwrap();
        let range = stored.range(Stream::Stdout).unwrap_or_default();
        let mut frames =
            stored.frames(Offsets { stdout: range.start, stderr: 0 }, Offsets { stdout: range.end, stderr: 0 });
        let mut read = Vec::new();
        while let Some(Frame::Output(_, data)) = frames.next_frame().unwrap() {
            read.extend(data);
        }
        assert!(read == bytes(range.clone()));
        range
    }

    #[test]
    fn a_loud_process_drops_its_own_oldest_bytes_and_not_a_quiet_ones() {
        let root = tempfile::tempdir().unwrap();
        let mut writer = OutputWriter::new(root.path().into(), CAP);
        write(&mut writer, "quiet.1", 0..1000);
        write(&mut writer, "main", 0..5 * CAP);
        assert_eq!(stored(root.path(), "quiet.1"), 0..1000);
        let loud = stored(root.path(), "main");
        assert!(loud.end == 5 * CAP && (CAP * 7 / 8..=CAP - 1000).contains(&(loud.end - loud.start)), "{loud:?}");
    }

    #[test]
    fn many_processes_give_way_oldest_first_across_generations() {
        let root = tempfile::tempdir().unwrap();
        for number in 0..6 {
            let mut writer = OutputWriter::new(root.path().into(), CAP);
            writer.load().unwrap();
            write(&mut writer, &number.to_string(), 0..CAP / 4);
        }
        let sizes: Vec<_> = (0..6).map(|number| stored(root.path(), &number.to_string()).count() as u64).collect();
        assert_eq!((sizes.iter().sum::<u64>(), sizes[5]), (CAP, CAP / 4));
    }

    #[test]
    fn a_snapshot_keeps_what_there_was_and_a_repeat_changes_nothing() {
        let [root, snapshot] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let mut writer = OutputWriter::new(root.path().into(), CAP);
        write(&mut writer, "job", 0..100);
        writer.save(snapshot.path()).unwrap();
        write(&mut writer, "job", 50..300);
        assert_eq!([stored(snapshot.path(), "job"), stored(root.path(), "job")], [0..100, 0..300]);
        write(&mut writer, "job", 400..500);
        assert_eq!(stored(root.path(), "job"), 400..500);
    }
}
