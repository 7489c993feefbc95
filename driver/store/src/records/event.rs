//! A line of `events.jsonl`. A keeper sends its followers these same lines.

use std::io;
use std::path::Path;

use berth_model::{
    ChannelInfo, ChannelKind, ChannelState, CloseReason, Event, Happening, ProcessId, ProcessInfo, ProcessState,
    Result, Side, State,
};
use serde::{Deserialize, Serialize};

use crate::format;

#[derive(Serialize, Deserialize)]
struct EventRecord {
    time: String,
    #[serde(flatten, with = "HappeningRecord")]
    what: Happening,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Happening", tag = "event", rename_all = "snake_case")]
enum HappeningRecord {
    Sandbox { generation: u64, state: State, reason: Option<String> },
    ChannelOpened(#[serde(with = "ChannelRecord")] ChannelInfo),
    ChannelClosed(#[serde(with = "ChannelRecord")] ChannelInfo),
    ProcessEnded(#[serde(with = "EndedProcessRecord")] ProcessInfo),
    OutOfMemory { generation: u64, process: Option<ProcessId>, kills: u64 },
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ChannelInfo")]
struct ChannelRecord {
    id: String,
    kind: ChannelKind,
    process: Option<ProcessId>,
    target: Option<String>,
    parent: Option<String>,
    name: Option<String>,
    rule: Option<String>,
    generation: u64,
    state: ChannelState,
    reason: Option<CloseReason>,
    detail: Option<String>,
    closed_by: Option<Side>,
    bytes_in: u64,
    bytes_out: u64,
    opened_at: String,
    closed_at: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ProcessInfo")]
struct EndedProcessRecord {
    id: ProcessId,
    pid: Option<u32>,
    command: Vec<String>,
    generation: u64,
    state: ProcessState,
    exit_code: Option<u8>,
    signal: Option<u8>,
    timed_out: bool,
    oom_killed: bool,
    stdout_bytes: u64,
    stderr_bytes: u64,
}

pub fn encode(Event { time, what }: Event) -> io::Result<Vec<u8>> {
    format::encode(&EventRecord { time, what }, Vec::new())
}

/// `path` is the file that the lines are from, for an error to name.
pub fn decode_lines(lines: &[u8], path: &Path) -> Result<Vec<Event>> {
    let records: Vec<EventRecord> = format::decode_lines(lines, path)?;
    Ok(records.into_iter().map(|EventRecord { time, what }| Event { time, what }).collect())
}
