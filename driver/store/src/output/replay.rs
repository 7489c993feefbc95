//! Answers for a process whose VM has ended, with the frames that the agent would have sent.

use std::io;

use berth_model::ledger::{Fate, Record};
use berth_model::{Close, CloseReason, Offsets, Position, Refusal, Result, Side, Stream, View};
use berth_protocol::{Attached, Exit, Frame, Message, resolve_position};

use super::reader::{StoredFrames, StoredOutput, missing};
use crate::sandbox::SandboxFolder;

#[derive(Debug)]
pub struct Replay {
    first: Option<Frame>,
    output: StoredFrames,
    last: Option<Frame>,
}

impl Replay {
    pub fn new(folder: &SandboxFolder, record: &Record, view: View) -> Result<Self> {
        let wanted = match view {
            View::Follow { from: Position::At { stdout, stderr }, .. } => {
                Offsets { stdout, stderr: stderr.unwrap_or(0) }
            }
            _ => Offsets::default(),
        };
        let stored = StoredOutput::open(folder.path(), &record.id, wanted)?;
        let stored_end = Offsets::from_fn(|stream| stored.range(stream).map_or(0, |range| range.end));
        let end = Offsets::from_fn(|stream| match stored.gap(stream) {
            // The reader gets no further than this, and is told what lies between.
            Some(gap) if !matches!(view, View::Exit | View::Nothing | View::Input) => gap.end,
            _ => stored_end[stream].max(record.written[stream]),
        });
        let oldest = Offsets::from_fn(|stream| stored.range(stream).map_or(end[stream], |range| range.start));
        let from = starting_point(record, view, oldest, end)?;
        let delivered = Offsets::from_fn(|stream| stored_end[stream].max(from[stream]));
        let attached = Attached { pid: record.pid.unwrap_or(0), terminal: false, from, input_offset: 0 };
        Ok(Self {
            first: Some(Message::Attached(attached).into()),
            output: stored.frames(from, end),
            last: Some(last_frame(record, view, delivered, end)),
        })
    }

    pub fn next_frame(&mut self) -> io::Result<Option<Frame>> {
        if let Some(first) = self.first.take() {
            return Ok(Some(first));
        }
        Ok(self.output.next_frame()?.or_else(|| self.last.take()))
    }
}

fn starting_point(record: &Record, view: View, oldest: Offsets, end: Offsets) -> Result<Offsets, Refusal> {
    let exited = matches!(record.fate, Fate::Exited(_));
    let readable = exited || record.id.is_main() || oldest != end;
    match view {
        View::Exit | View::Nothing | View::Input if exited => Ok(end),
        View::Follow { from: from @ Position::At { .. }, .. } if readable => resolve_position(from, oldest, end),
        // Nothing is kept, and that must not pass for a process that wrote nothing.
        View::Kept | View::Follow { .. } if exited && oldest == end => resolve_position(Position::START, oldest, end),
        View::Kept | View::Follow { .. } if readable => Ok(oldest),
        _ => Err(Refusal::Lost(record.id.clone())),
    }
}

fn last_frame(record: &Record, view: View, delivered: Offsets, end: Offsets) -> Frame {
    if let Some(stream) = Stream::BOTH.into_iter().find(|stream| delivered[*stream] < end[*stream]) {
        return Message::Refused(missing(stream, delivered[stream]..end[stream])).into();
    }
    match (record.fate, view) {
        (Fate::Exited(exit), _) => Message::Exited(Exit { offsets: end, ..exit }).into(),
        (_, View::Kept) => Close::new(CloseReason::Finished, Side::Host).into(),
        _ => Message::Refused(Refusal::Lost(record.id.clone())).into(),
    }
}
