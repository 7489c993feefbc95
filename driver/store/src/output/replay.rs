//! Answers for a process whose VM has ended, with the frames that the agent would have sent.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use berth_model::ledger::{Fate, Record};
use berth_model::{Close, CloseReason, Offsets, Position, Refusal, Result, Side, Stream, View, at};
use berth_protocol::{Attached, Exit, Frame, MAX_DATA, Message, PerStream, resolve_position};

use super::segments;
use crate::sandbox::SandboxFolder;

#[derive(Debug)]
enum Part {
    Frame(Frame),
    /// The rest of this file.
    Output(Stream, File),
}

#[derive(Debug)]
pub struct Replay(VecDeque<Part>);

/// What the host has of one stream.
#[derive(Debug, Default)]
struct Stored {
    /// Each with the offset of its first byte.
    files: Vec<(u64, File)>,
    end: u64,
}

impl Stored {
    fn open(folder: &SandboxFolder, stream: Stream) -> Result<Self> {
        let mut stored = Self::default();
        for segment in segments::list(folder, stream)? {
            let file = File::open(&segment.path).map_err(at(&segment.path))?;
            stored.end = segment.start.saturating_add(file.metadata()?.len());
            stored.files.push((segment.start, file));
        }
        Ok(stored)
    }
}

impl Replay {
    pub fn new(folder: &SandboxFolder, record: &Record, view: View) -> Result<Self> {
        let mut stored = PerStream::<Stored>::default();
        if record.id.is_main() {
            for stream in Stream::BOTH {
                stored[stream] = Stored::open(folder, stream)?;
            }
        }
        let end = Offsets::from_fn(|stream| stored[stream].end.max(record.written[stream]));
        let oldest = Offsets::from_fn(|stream| stored[stream].files.first().map_or(end[stream], |(start, _)| *start));
        let from = starting_point(record, view, oldest, end)?;

        let attached = Attached { pid: record.pid.unwrap_or(0), terminal: false, from, input_offset: 0 };
        let mut parts = VecDeque::from([Part::Frame(Message::Attached(attached).into())]);
        for stream in Stream::BOTH.into_iter().filter(|stream| from[*stream] < end[*stream]) {
            for (start, mut file) in std::mem::take(&mut stored[stream].files) {
                file.seek(SeekFrom::Start(from[stream].saturating_sub(start)))?;
                parts.push_back(Part::Output(stream, file));
            }
        }
        let delivered = Offsets::from_fn(|stream| stored[stream].end.max(from[stream]));
        parts.push_back(Part::Frame(last_frame(record, view, delivered, end)));
        Ok(Self(parts))
    }

    pub fn next_frame(&mut self) -> io::Result<Option<Frame>> {
        loop {
            match self.0.pop_front() {
                None => return Ok(None),
                Some(Part::Frame(frame)) => return Ok(Some(frame)),
                Some(Part::Output(stream, file)) => {
                    let mut data = Vec::new();
                    if (&file).take(MAX_DATA as u64).read_to_end(&mut data)? > 0 {
                        self.0.push_front(Part::Output(stream, file));
                        return Ok(Some(Frame::Output(stream, data.into())));
                    }
                }
            }
        }
    }
}

fn starting_point(record: &Record, view: View, oldest: Offsets, end: Offsets) -> Result<Offsets, Refusal> {
    let exited = matches!(record.fate, Fate::Exited(_));
    // Of the lost processes, only the main one has anything to show.
    let readable = exited || record.id.is_main();
    match view {
        View::Exit | View::Nothing if exited => Ok(end),
        View::Follow { from: from @ Position::At { .. }, .. } if readable => resolve_position(from, oldest, end),
        // Nothing is kept, and that must not pass for a process that wrote nothing.
        View::Kept | View::Follow { .. } if exited && oldest == end => resolve_position(Position::START, oldest, end),
        View::Kept | View::Follow { .. } if readable => Ok(oldest),
        _ => Err(Refusal::Lost(record.id.clone())),
    }
}

fn last_frame(record: &Record, view: View, delivered: Offsets, end: Offsets) -> Frame {
    // The VM may have ended before all that the process wrote had reached the host.
    if let Some(stream) = Stream::BOTH.into_iter().find(|stream| delivered[*stream] < end[*stream]) {
        return Message::Refused(Refusal::OutputGone { stream, oldest: end[stream] }).into();
    }
    match (record.fate, view) {
        (Fate::Exited(exit), _) => Message::Exited(Exit { offsets: end, ..exit }).into(),
        (_, View::Kept) => Close::new(CloseReason::Finished, Side::Host).into(),
        _ => Message::Refused(Refusal::Lost(record.id.clone())).into(),
    }
}
