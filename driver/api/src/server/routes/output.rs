//! A process's output, as JSON lines or as frames.

use async_stream::stream;
use axum::body::Bytes;
use axum::http::HeaderMap;
use axum::http::header::ACCEPT;
use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berth_client::{
    Error, Offsets, Position, Process, ProcessEvent, ProcessId, ProcessState, Result, Sandbox, Stream, View,
};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::server::error::Answer;
use crate::server::extract::{Query, Segment, Target};
use crate::server::streams::{self, JSON_LINES, KEEPALIVE};
use crate::server::wire::events::OutputEvent;

pub const FRAMES: &str = "application/vnd.berth.frames";
const STDOUT_FRAME: u8 = 1;
const STDERR_FRAME: u8 = 2;
const EVENT_FRAME: u8 = 3;
/// Well below what the guest keeps of each stream.
const MOST_UNRECORDED: u64 = 2 << 20;

pub struct Reader {
    pub process: Process,
    /// Set while this is the channel that started the process, whose output so is not recorded.
    ///
    /// A network can hold more than the guest keeps, and lose it. So for a remote caller a long stream moves to a
    /// second channel, by which the keeper begins to record.
    pub unrecorded_in: Option<Sandbox>,
}

impl Reader {
    async fn record_if_long(&mut self) -> Result {
        let offsets = self.process.offsets();
        if let Some(sandbox) = self.unrecorded_in.take_if(|_| offsets.stdout.max(offsets.stderr) > MOST_UNRECORDED) {
            self.process.remote().detach();
            self.process =
                sandbox.attach(self.process.id(), View::Follow { from: offsets.into(), input: false }).await?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Encoding {
    Lines,
    Frames,
}

fn frame_head(kind: u8, len: usize) -> Vec<u8> {
    [&[kind], &(len as u32).to_be_bytes()[..]].concat()
}

impl Encoding {
    fn event(self, event: OutputEvent) -> Bytes {
        if self == Self::Lines {
            return streams::line(&event);
        }
        let json = streams::json(&event);
        [frame_head(EVENT_FRAME, json.len()), json].concat().into()
    }

    fn output(self, stream: Stream, offset: u64, data: Bytes) -> Vec<Bytes> {
        if self == Self::Lines {
            return vec![self.event(OutputEvent::Output {
                stream: stream.to_string(),
                offset,
                data: BASE64_STANDARD.encode(data),
            })];
        }
        let kind = if stream == Stream::Stdout { STDOUT_FRAME } else { STDERR_FRAME };
        vec![frame_head(kind, data.len()).into(), data]
    }
}

fn attached(process: &Process) -> OutputEvent {
    let Offsets { stdout, stderr } = process.offsets();
    let (id, input) = (process.id().to_string(), process.input_offset());
    OutputEvent::Attached { id, pid: process.pid(), terminal: process.has_terminal(), stdout, stderr, input }
}

pub fn respond(reader: Reader, headers: &HeaderMap) -> Response {
    respond_until(reader, None, headers)
}

/// With `end`, it stops there and says that it has caught up.
fn respond_until(mut reader: Reader, end: Option<Offsets>, headers: &HeaderMap) -> Response {
    let wants_frames = headers.get(ACCEPT).is_some_and(|accept| accept.to_str().is_ok_and(|it| it.contains(FRAMES)));
    let (encoding, media_type) = if wants_frames { (Encoding::Frames, FRAMES) } else { (Encoding::Lines, JSON_LINES) };
    let pieces = stream! {
        yield encoding.event(attached(&reader.process));
        let last = loop {
            if let Err(error) = reader.record_if_long().await {
                break OutputEvent::Error((&error).into());
            }
            let offsets = reader.process.offsets();
            if end.is_some_and(|end| offsets.stdout >= end.stdout && offsets.stderr >= end.stderr) {
                break OutputEvent::CaughtUp;
            }
            match tokio::time::timeout(KEEPALIVE, reader.process.next()).await {
                Ok(Ok(ProcessEvent::Output(stream, data))) => {
                    for piece in encoding.output(stream, offsets[stream], data) {
                        yield piece;
                    }
                }
                Ok(Ok(ProcessEvent::OutputEnd(_))) => {}
                Ok(Ok(ProcessEvent::Exited(status))) => break OutputEvent::Exited(status.into()),
                Ok(Ok(ProcessEvent::CaughtUp)) => break OutputEvent::CaughtUp,
                Ok(Err(error)) => break OutputEvent::Error((&error).into()),
                Err(_) => yield encoding.event(OutputEvent::Keepalive),
            }
        };
        if matches!(last, OutputEvent::CaughtUp) {
            reader.process.remote().detach();
        }
        yield encoding.event(last);
    };
    streams::response(media_type, pieces)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Reading {
    /// The offset to begin at. Without either, each stream begins at the oldest byte that is kept.
    stdout: Option<u64>,
    /// It needs `stdout`.
    stderr: Option<u64>,
    /// If false, it ends with what has been written so far.
    follow: Option<bool>,
}

/// How much a process has written, if it runs on.
async fn written_so_far(sandbox: &Sandbox, id: &ProcessId) -> Result<Option<Offsets>> {
    let processes = sandbox.processes().await?;
    let running = processes.iter().find(|process| process.id == *id && process.state == ProcessState::Running);
    Ok(running.map(|process| Offsets { stdout: process.stdout_bytes, stderr: process.stderr_bytes }))
}

/// Reads a process's output from these offsets, and then its status
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/processes/{process}/output", params(Reading), responses(
    (status = 200, description = "Its output", content((OutputEvent = JSON_LINES), (String = FRAMES))),
))]
pub async fn read_output(
    mut target: Target,
    Segment(id): Segment<ProcessId>,
    Query(reading): Query<Reading>,
    headers: HeaderMap,
) -> Answer<Response> {
    let from = match reading {
        Reading { stdout: Some(stdout), stderr, .. } => Position::At { stdout, stderr },
        Reading { stderr: None, .. } => Position::Oldest,
        _ => return Err(Error::invalid("stderr needs stdout; give both offsets").into()),
    };
    let id = &id;
    let process =
        target.awake(|sandbox| async move { sandbox.attach(id, View::Follow { from, input: false }).await }).await?;
    let end = if reading.follow == Some(false) { written_so_far(&target.sandbox, id).await? } else { None };
    Ok(respond_until(Reader { process, unrecorded_in: None }, end, &headers))
}
