//! One process as the agent keeps it: its output, its input, its exit, and who is reading.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::close::{Close, CloseReason, Side};
use crate::exec::{Attached, Exit, ExitStatus, INPUT_WINDOW, Offsets, PerStream, Position, Stream, View};
use crate::frame::{Frame, FrameError, MAX_DATA};
use crate::message::Message;
use crate::output::OutputLog;
use crate::refusal::Refusal;

/// The process is not read while an attached client is this many bytes behind.
pub const MAX_LAG: u64 = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ReaderId(u64);

#[derive(Debug)]
struct Reader {
    id: ReaderId,
    /// `None` for a stream that this client does not read, or has read to its end.
    cursor: PerStream<Option<u64>>,
    /// Where it stops. Unknown until the exit, unless it wants only what was kept.
    limit: Option<Offsets>,
    /// The stream that goes first next time, so that neither starves the other.
    turn: Stream,
    /// Set for the client that writes input.
    writer: Option<Writer>,
    /// It reads on after the exit, for what a background child still writes.
    is_recorder: bool,
    /// It has [`View::Input`].
    is_feeder: bool,
    /// A later feeder has taken its place.
    is_displaced: bool,
    /// Goes before anything else.
    announcement: Option<Attached>,
}

#[derive(Debug)]
struct Writer {
    /// Credit earned and not yet sent.
    owed: u32,
    /// Credit sent and not yet used.
    granted: u32,
}

#[derive(Debug, Default)]
struct Input {
    queue: VecDeque<Bytes>,
    /// Bytes accepted and not yet written to the process.
    unwritten: u32,
    accepted: u64,
    /// No more is accepted.
    closed: bool,
}

/// What to do with a process's standard input.
#[derive(Debug, PartialEq, Eq)]
pub enum NextInput {
    /// Write this, then report `input_written`.
    Write(Bytes),
    Close,
}

#[derive(Debug)]
pub struct Process {
    pub pid: u32,
    terminal: bool,
    logs: PerStream<OutputLog>,
    ended: PerStream<bool>,
    exit: Option<Exit>,
    input: Input,
    readers: Vec<Reader>,
    next_reader: u64,
}

/// Where a client that asks for `position` begins, given what is kept.
pub fn resolve_position(position: Position, oldest: Offsets, end: Offsets) -> Result<Offsets, Refusal> {
    let Position::At { stdout, stderr } = position else { return Ok(oldest) };
    let from = Offsets { stdout, stderr: stderr.unwrap_or(oldest.stderr) };
    for stream in Stream::BOTH {
        if from[stream] < oldest[stream] {
            return Err(Refusal::OutputGone { stream, oldest: oldest[stream] });
        }
        if from[stream] > end[stream] {
            return Err(Refusal::BeyondOutput { stream, end: end[stream] });
        }
    }
    Ok(from)
}

impl Process {
    pub fn new(pid: u32, terminal: bool, stdin: bool) -> Self {
        Self {
            pid,
            terminal,
            logs: PerStream::default(),
            ended: PerStream::default(),
            exit: None,
            input: Input { closed: !stdin, ..Input::default() },
            readers: Vec::new(),
            next_reader: 0,
        }
    }

    pub fn exit(&self) -> Option<Exit> {
        self.exit
    }

    pub fn written(&self) -> Offsets {
        Offsets::from_fn(|stream| self.logs[stream].end())
    }

    pub fn oldest(&self) -> Offsets {
        Offsets::from_fn(|stream| self.logs[stream].start())
    }

    pub fn attach(&mut self, view: View) -> Result<(ReaderId, Attached), Refusal> {
        let oldest = self.oldest();
        let end = self.written();
        let from = match view {
            View::Follow { from: Position::Natural, .. } if self.terminal && self.exit.is_none() => end,
            View::Follow { from, .. } => resolve_position(from, oldest, end)?,
            View::Kept => oldest,
            View::Exit | View::Nothing | View::Input => end,
        };
        let is_feeder = view == View::Input;
        if is_feeder {
            // That may be this client's own earlier connection, whose end nobody has noticed yet.
            for earlier in self.readers.iter_mut().filter(|reader| reader.is_feeder) {
                earlier.is_displaced = true;
                earlier.writer = None;
            }
        }
        let writes = is_feeder || matches!(view, View::Follow { input: true, .. });
        if writes && !self.input.closed && self.readers.iter().any(|reader| reader.writer.is_some()) {
            return Err(Refusal::InputBusy);
        }
        let reads = matches!(view, View::Follow { .. } | View::Kept);
        let id = ReaderId(self.next_reader);
        self.next_reader += 1;
        self.readers.push(Reader {
            id,
            cursor: PerStream::from_fn(|stream| reads.then_some(from[stream])),
            limit: (self.exit.is_some() || matches!(view, View::Kept | View::Nothing)).then_some(end),
            turn: Stream::Stdout,
            writer: writes.then(|| Writer { owed: INPUT_WINDOW - self.input.unwritten, granted: 0 }),
            is_recorder: false,
            is_feeder,
            is_displaced: false,
            announcement: None,
        });
        Ok((id, Attached { pid: self.pid, terminal: self.terminal, from, input_offset: self.input.accepted }))
    }

    /// Turns a client into one that records: see [`Message::Record`].
    pub fn record(&mut self, id: ReaderId) {
        let from = self.oldest();
        let Some(reader) = self.readers.iter_mut().find(|reader| reader.id == id) else { return };
        reader.cursor = PerStream::from_fn(|stream| Some(from[stream]));
        reader.limit = None;
        reader.writer = None;
        reader.is_recorder = true;
        reader.announcement =
            Some(Attached { pid: self.pid, terminal: self.terminal, from, input_offset: self.input.accepted });
    }

    /// See [`Message::Leave`].
    pub fn leave(&mut self, id: ReaderId) {
        let end = self.written();
        if let Some(reader) = self.readers.iter_mut().find(|reader| reader.id == id) {
            reader.limit.get_or_insert(end);
        }
    }

    pub fn is_attached(&self, id: ReaderId) -> bool {
        self.readers.iter().any(|reader| reader.id == id)
    }

    /// Forgets a client. The process sees nothing of it, not even an end of input.
    pub fn detach(&mut self, id: ReaderId) {
        self.readers.retain(|reader| reader.id != id);
    }

    /// The next frame for this client, if one is due. After `Exited` or `Close` there is none.
    pub fn poll(&mut self, id: ReaderId) -> Option<Frame> {
        let reader = self.readers.iter_mut().find(|reader| reader.id == id)?;
        if reader.is_displaced {
            self.detach(id);
            return Some(
                Close::new(CloseReason::Refused, Side::Guest).because("another client writes the input now").into(),
            );
        }
        if let Some(attached) = reader.announcement.take() {
            return Some(Message::Attached(attached).into());
        }
        if let Some(writer) = &mut reader.writer {
            if self.input.closed {
                reader.writer = None;
                return Some(Message::InputClosed.into());
            }
            // Small grants wait, unless the client is running dry.
            if writer.owed > 0 && writer.granted <= INPUT_WINDOW / 2 {
                writer.granted += writer.owed;
                return Some(Message::Credit(std::mem::take(&mut writer.owed)).into());
            }
        }
        let other = if reader.turn == Stream::Stdout { Stream::Stderr } else { Stream::Stdout };
        for (stream, next) in [(reader.turn, other), (other, reader.turn)] {
            let Some(cursor) = reader.cursor[stream] else { continue };
            let log = &self.logs[stream];
            let end = reader.limit.map_or(log.end(), |limit| limit[stream]);
            if cursor < end {
                let data = log.read(cursor, end.min(cursor + MAX_DATA as u64));
                reader.cursor[stream] = Some(cursor + data.len() as u64);
                reader.turn = next;
                return Some(Frame::Output(stream, data));
            }
            if self.ended[stream] && reader.limit.is_none() {
                reader.cursor[stream] = None;
                return Some(Message::OutputEnd(stream).into());
            }
        }
        let has_recorded_all = reader.is_recorder && self.exit.is_some() && reader.cursor == PerStream::default();
        let offsets = if has_recorded_all { self.written() } else { reader.limit? };
        self.detach(id);
        Some(match self.exit {
            Some(exit) => Message::Exited(Exit { offsets, ..exit }).into(),
            None => Close::new(CloseReason::Finished, Side::Guest).into(),
        })
    }

    /// Takes input from a client, which must hold the credit for it.
    pub fn receive_input(&mut self, id: ReaderId, data: Bytes) -> Result<(), FrameError> {
        if self.input.closed || self.readers.iter().any(|reader| reader.id == id && reader.is_displaced) {
            return Ok(()); // It crossed our `InputClosed` or our `Close`.
        }
        let len = data.len() as u32;
        let writer = self.writer(id).filter(|writer| writer.granted >= len).ok_or(FrameError::Unexpected)?;
        writer.granted -= len;
        self.input.unwritten += len;
        self.input.accepted += u64::from(len);
        if len > 0 {
            self.input.queue.push_back(data);
        }
        Ok(())
    }

    /// As [`Process::receive_input`], for a client within the agent, which needs no `Credit` sent to it. Returns false
    /// if there is no room for `data` yet.
    pub fn offer_input(&mut self, id: ReaderId, data: Bytes) -> bool {
        // Input that nobody takes any more is dropped.
        let Some(writer) = self.writer(id) else { return true };
        writer.granted += std::mem::take(&mut writer.owed);
        self.receive_input(id, data).is_ok()
    }

    /// Up to `most` of the last bytes of a stream.
    pub fn tail(&self, stream: Stream, most: u64) -> Vec<u8> {
        let log = &self.logs[stream];
        let from = log.start().max(log.end().saturating_sub(most));
        let mut tail = Vec::new();
        while from + (tail.len() as u64) < log.end() {
            tail.extend_from_slice(&log.read(from + tail.len() as u64, log.end()));
        }
        tail
    }

    /// A client's input has ended. A terminal's cannot: it stays open for the next client.
    pub fn end_input(&mut self, id: ReaderId) {
        if self.writer(id).is_some() && !self.terminal {
            self.input.closed = true;
        }
    }

    pub fn next_input(&mut self) -> Option<NextInput> {
        self.input.queue.pop_front().map(NextInput::Write).or(self.input.closed.then_some(NextInput::Close))
    }

    pub fn input_written(&mut self, len: usize) {
        self.input.unwritten -= len as u32;
        for writer in self.readers.iter_mut().filter_map(|reader| reader.writer.as_mut()) {
            writer.owed += len as u32;
        }
    }

    /// The process closed its standard input.
    pub fn input_refused(&mut self) {
        self.input.closed = true;
        self.input.queue = VecDeque::new();
    }

    /// This client reads no more of `stream`.
    pub fn ignore(&mut self, id: ReaderId, stream: Stream) {
        if let Some(reader) = self.readers.iter_mut().find(|reader| reader.id == id) {
            reader.cursor[stream] = None;
        }
    }

    /// Whether more of `stream` may be read from the process now.
    pub fn wants_output(&self, stream: Stream) -> bool {
        // A client with a fixed limit needs nothing new, so it holds up a process only to bound memory.
        let needed = self.readers.iter().filter_map(|reader| {
            let (cursor, limit) = (reader.cursor[stream]?, reader.limit.map(|limit| limit[stream]));
            limit.is_none_or(|limit| cursor < limit).then(|| limit.unwrap_or(cursor))
        });
        needed.min().is_none_or(|offset| self.logs[stream].end() - offset < MAX_LAG)
    }

    pub fn end_output(&mut self, stream: Stream) {
        self.ended[stream] = true;
    }

    /// The process was reaped, and all that it had written is in the logs.
    pub fn exited(&mut self, status: ExitStatus) {
        let offsets = self.written();
        self.exit = Some(Exit { status, offsets });
        self.input_refused();
        for reader in self.readers.iter_mut().filter(|reader| !reader.is_recorder) {
            reader.limit.get_or_insert(offsets);
        }
    }

    pub(crate) fn append(&mut self, stream: Stream, data: Vec<u8>) {
        self.logs[stream].append(data);
    }

    pub(crate) fn kept(&self, stream: Stream) -> u64 {
        self.logs[stream].kept()
    }

    /// Drops all but the last `keep` bytes, sparing what a client has yet to read. Returns the bytes freed.
    pub(crate) fn trim(&mut self, stream: Stream, keep: u64) -> u64 {
        let unread = self.readers.iter().filter_map(|reader| {
            reader.cursor[stream].filter(|cursor| reader.limit.is_none_or(|limit| *cursor < limit[stream]))
        });
        let offset = unread.fold(self.logs[stream].end().saturating_sub(keep), u64::min);
        self.logs[stream].evict_to(offset)
    }

    fn writer(&mut self, id: ReaderId) -> Option<&mut Writer> {
        self.readers.iter_mut().find(|reader| reader.id == id)?.writer.as_mut()
    }
}
