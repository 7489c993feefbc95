//! The entries of a sandbox's event log.

use berth_protocol::ProcessId;
use serde::Serialize;

use crate::info::{ChannelInfo, ProcessInfo};
use crate::status::State;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Event {
    pub time: String,
    #[serde(flatten)]
    pub what: Happening,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Happening {
    Sandbox {
        generation: u64,
        state: State,
        reason: Option<String>,
    },
    ChannelOpened(ChannelInfo),
    ChannelClosed(ChannelInfo),
    ProcessEnded(ProcessInfo),
    /// The guest's kernel has killed `kills` of what `process` is or has started, for want of memory.
    OutOfMemory {
        generation: u64,
        process: Option<ProcessId>,
        kills: u64,
    },
}
