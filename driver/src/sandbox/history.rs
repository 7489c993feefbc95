//! What outlasts a VM: the results of its processes, and the output of the main one.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::PathBuf;

use berth_protocol::frame::{Frame, MAX_DATA};
use berth_protocol::ledger::{Fate, Ledger, Record};
use berth_protocol::message::{Attached, Exit, Message, PerStream};
use berth_protocol::process::resolve;
use berth_protocol::table::KEPT_PER_STREAM;
use berth_runtime::link::{Link, LinkError};

use super::folder::Folder;
use crate::{Close, CloseReason, Offsets, Refusal, Result, Side, Stream, View, stored};

/// The ledger as it was stored. What it lists as running is lost, unless a restored guest turns out to have it.
pub fn load(folder: &Folder) -> Result<Ledger> {
    stored::read_lines(&folder.ledger()).map(Ledger::load)
}

/// The files that hold a stream of the main process, each with the offset of its first byte, in order.
fn segments(folder: &Folder, stream: Stream) -> Vec<(u64, PathBuf)> {
    let prefix = format!("main.{stream}.");
    let mut all: Vec<_> = stored::entries(&folder.path)
        .filter_map(|(name, path)| Some((name.strip_prefix(&prefix)?.parse().ok()?, path)))
        .collect();
    all.sort();
    all
}

pub fn forget_main(folder: &Folder) {
    Stream::BOTH.iter().flat_map(|stream| segments(folder, *stream)).for_each(|(_, path)| _ = fs::remove_file(path));
}

/// Writes one stream to two files in turn, so that between one and two times the promised amount is kept.
pub struct Recorder {
    stream: Stream,
    offset: u64,
    segment: Option<(u64, File)>,
}

impl Recorder {
    pub fn new(stream: Stream, offset: u64) -> Self {
        Self { stream, offset, segment: None }
    }

    pub fn append(&mut self, folder: &Folder, data: &[u8]) {
        if self.segment.as_ref().is_none_or(|(start, _)| self.offset.wrapping_sub(*start) >= KEPT_PER_STREAM) {
            // After a failed write nothing older is kept, because what is kept must have no gap.
            let previous = self.segment.as_ref().map(|(start, _)| *start);
            segments(folder, self.stream)
                .into_iter()
                .filter(|(start, _)| Some(*start) != previous)
                .for_each(|(_, path)| _ = fs::remove_file(path));
            let file = stored::private().open(folder.file(&format!("main.{}.{}", self.stream, self.offset)));
            self.segment = file.ok().map(|file| (self.offset, file));
        }
        self.segment.take_if(|(_, file)| file.write_all(data).is_err());
        self.offset = self.offset.wrapping_add(data.len() as u64);
    }
}

/// Answers for a process whose VM has ended, as the agent would have.
pub async fn replay(folder: &Folder, record: &Record, view: View, link: &mut Link) -> Result<(), LinkError> {
    let stored = PerStream::from_fn(|stream| if record.id.is_main() { segments(folder, stream) } else { Vec::new() });
    let stored_end = |stream| {
        stored[stream].last().and_then(|(start, path): &(u64, PathBuf)| start.checked_add(path.metadata().ok()?.len()))
    };
    let end = Offsets::from_fn(|stream| stored_end(stream).unwrap_or(0).max(record.written[stream]));
    let oldest = Offsets::from_fn(|stream| stored[stream].first().map_or(end[stream], |(start, _)| *start));
    let lost = Refusal::Lost(record.id.clone());
    let from = match (view, record.fate) {
        (View::Exit | View::Nothing, Fate::Exited(_)) => Ok(end),
        (View::Follow { from: from @ crate::Position::At { .. }, .. }, Fate::Exited(_)) => resolve(from, oldest, end),
        (View::Kept | View::Follow { .. }, Fate::Exited(_)) if oldest == end && end != Offsets::default() => {
            resolve(crate::Position::START, oldest, end)
        }
        (_, Fate::Exited(_)) => Ok(oldest),
        (View::Kept, _) if record.id.is_main() => Ok(oldest),
        (View::Follow { from, .. }, _) if record.id.is_main() => resolve(from, oldest, end),
        _ => Err(lost.clone()),
    };
    let from = match from {
        Ok(from) => from,
        Err(refusal) => return link.send(Message::Refused(refusal)).await,
    };
    link.send(Message::Attached(Attached { pid: record.pid.unwrap_or(0), terminal: false, from, input_offset: 0 }))
        .await?;
    for stream in Stream::BOTH.into_iter().filter(|stream| from[*stream] < end[*stream]) {
        for (start, path) in &stored[stream] {
            let (mut file, mut chunk) = (File::open(path)?, vec![0; MAX_DATA]);
            file.seek(SeekFrom::Start(from[stream].saturating_sub(*start)))?;
            while let count @ 1.. = file.read(&mut chunk)? {
                link.send(Frame::Output(stream, chunk[..count].to_vec().into())).await?;
            }
        }
    }
    // The VM may have ended before all that the process wrote had reached the host.
    if let Some(stream) =
        Stream::BOTH.into_iter().find(|stream| stored_end(*stream).unwrap_or(0).max(from[*stream]) < end[*stream])
    {
        return link.send(Message::Refused(Refusal::OutputGone { stream, oldest: end[stream] })).await;
    }
    match (record.fate, view) {
        (Fate::Exited(exit), _) => link.send(Message::Exited(Exit { offsets: end, ..exit })).await,
        (_, View::Kept) => link.send(Close::new(CloseReason::Finished, Side::Host)).await,
        _ => link.send(Message::Refused(lost)).await,
    }
}
