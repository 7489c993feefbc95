//! Why a channel closed, and who closed it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The longest explanation that a close or a refusal keeps, in bytes.
pub const MAX_DETAIL: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    Client,
    Guest,
    Host,
}

/// Why a channel closed. The order is part of the wire format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CloseReason {
    /// Both directions ended cleanly, or the request was answered.
    Finished,
    /// The process ended, and its status was delivered.
    Exited,
    /// The client left on purpose.
    Detached,
    /// The peer vanished without a word.
    Disconnected,
    /// A TCP peer aborted its connection.
    Reset,
    /// The request could not be met.
    Refused,
    /// The network policy forbids it.
    Denied,
    /// A stated limit was reached.
    Limit,
    /// The peer sent a truncated, oversized, malformed or untimely frame.
    ProtocolError,
    /// The guest did not answer the opening request in time.
    Unanswered,
    SandboxStopped,
    SandboxCrashed,
    /// A snapshot replaced this generation.
    SandboxRestored,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Close {
    pub reason: CloseReason,
    pub by: Side,
    pub detail: String,
}

impl Close {
    pub fn new(reason: CloseReason, by: Side) -> Self {
        Self { reason, by, detail: String::new() }
    }

    pub fn because(self, detail: impl fmt::Display) -> Self {
        Self { detail: clip(&detail.to_string(), MAX_DETAIL).to_owned(), ..self }
    }

    pub fn violation(by: Side, error: impl fmt::Display) -> Self {
        Self::new(CloseReason::ProtocolError, by).because(error)
    }
}

impl fmt::Display for Close {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.reason {
            CloseReason::Finished => "it finished",
            CloseReason::Exited => "the process exited",
            CloseReason::Detached => "the client detached",
            CloseReason::Disconnected => "the peer vanished",
            CloseReason::Reset => "the connection was reset",
            CloseReason::Refused => "it was refused",
            CloseReason::Denied => "the network policy denied it",
            CloseReason::Limit => "a limit was reached",
            CloseReason::ProtocolError => "the protocol was broken",
            CloseReason::Unanswered => "the guest did not answer",
            CloseReason::SandboxStopped => "the sandbox stopped",
            CloseReason::SandboxCrashed => "the sandbox crashed",
            CloseReason::SandboxRestored => "the sandbox was restored from a snapshot",
        })?;
        if self.detail.is_empty() { Ok(()) } else { write!(f, ": {}", self.detail) }
    }
}

/// The longest prefix of `text` within `limit` bytes.
pub fn clip(text: &str, limit: usize) -> &str {
    &text[..text.floor_char_boundary(limit)]
}
