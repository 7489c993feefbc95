//! What the rules want stored.

use berth_model::ledger::Record;
use berth_model::{ChannelInfo, ProcessId, State};

/// Each is to be carried out, in order, before anything else is done or said.
#[derive(Debug, Clone, PartialEq)]
pub enum Effect {
    StateChanged {
        state: State,
        reason: Option<String>,
    },
    ChannelOpened(ChannelInfo),
    /// It lacks only the time of closing.
    ChannelClosed(ChannelInfo),
    ProcessEnded(Record),
    OutOfMemory {
        process: Option<ProcessId>,
        kills: u64,
    },
    /// Any output that is stored under this id is of a process that is no longer remembered.
    OutputObsolete(ProcessId),
    /// A record has left the ledger, so the whole is to be stored anew.
    LedgerShrank,
}
