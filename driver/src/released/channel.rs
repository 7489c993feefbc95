//! What a channel is for, and why it closed.

use std::fmt;

use berth_model::Side;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChannelKind {
    Exec,
    Ssh,
    Forward,
    Egress,
    Copy,
}

/// Why a channel closed.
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
        Self { detail: berth_protocol::clip(&detail.to_string(), berth_protocol::MAX_DETAIL).to_owned(), ..self }
    }

    pub fn violation(by: Side, error: impl fmt::Display) -> Self {
        Self::new(CloseReason::ProtocolError, by).because(error)
    }
}

impl fmt::Display for Close {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        berth_model::Close { reason: self.reason.into(), by: self.by, detail: self.detail.clone() }.fmt(f)
    }
}

impl From<berth_model::Close> for Close {
    fn from(close: berth_model::Close) -> Self {
        Self { reason: close.reason.into(), by: close.by, detail: close.detail }
    }
}

impl From<berth_model::ChannelKind> for ChannelKind {
    fn from(kind: berth_model::ChannelKind) -> Self {
        match kind {
            berth_model::ChannelKind::Exec => Self::Exec,
            berth_model::ChannelKind::Ssh => Self::Ssh,
            berth_model::ChannelKind::Forward => Self::Forward,
            berth_model::ChannelKind::Egress => Self::Egress,
            berth_model::ChannelKind::Copy => Self::Copy,
        }
    }
}

impl From<berth_model::CloseReason> for CloseReason {
    fn from(reason: berth_model::CloseReason) -> Self {
        match reason {
            berth_model::CloseReason::Finished => Self::Finished,
            berth_model::CloseReason::Exited => Self::Exited,
            berth_model::CloseReason::Detached => Self::Detached,
            berth_model::CloseReason::Disconnected => Self::Disconnected,
            berth_model::CloseReason::Reset => Self::Reset,
            berth_model::CloseReason::Refused => Self::Refused,
            berth_model::CloseReason::Denied => Self::Denied,
            berth_model::CloseReason::Limit => Self::Limit,
            berth_model::CloseReason::ProtocolError => Self::ProtocolError,
            berth_model::CloseReason::Unanswered => Self::Unanswered,
            berth_model::CloseReason::SandboxStopped => Self::SandboxStopped,
            berth_model::CloseReason::SandboxCrashed => Self::SandboxCrashed,
            berth_model::CloseReason::SandboxRestored => Self::SandboxRestored,
        }
    }
}

impl From<CloseReason> for berth_model::CloseReason {
    fn from(reason: CloseReason) -> Self {
        match reason {
            CloseReason::Finished => Self::Finished,
            CloseReason::Exited => Self::Exited,
            CloseReason::Detached => Self::Detached,
            CloseReason::Disconnected => Self::Disconnected,
            CloseReason::Reset => Self::Reset,
            CloseReason::Refused => Self::Refused,
            CloseReason::Denied => Self::Denied,
            CloseReason::Limit => Self::Limit,
            CloseReason::ProtocolError => Self::ProtocolError,
            CloseReason::Unanswered => Self::Unanswered,
            CloseReason::SandboxStopped => Self::SandboxStopped,
            CloseReason::SandboxCrashed => Self::SandboxCrashed,
            CloseReason::SandboxRestored => Self::SandboxRestored,
        }
    }
}
