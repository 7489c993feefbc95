//! How a generation ends.

use berth_model::{Close, CloseReason, Code, Refusal, Side, State};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    Stopped {
        why: String,
    },
    Crashed {
        code: Code,
        why: String,
    },
    /// A snapshot takes its place.
    Replaced,
}

impl Outcome {
    pub fn stopped(why: impl ToString) -> Self {
        Self::Stopped { why: why.to_string() }
    }

    pub fn crashed(code: Code, why: impl ToString) -> Self {
        Self::Crashed { code, why: why.to_string() }
    }

    pub fn out_of_room() -> Self {
        Self::crashed(Code::NoSpace, "the host's disk is full; make room under BERTH_HOME")
    }

    pub fn state(&self) -> State {
        match self {
            Self::Stopped { .. } | Self::Replaced => State::Stopped,
            Self::Crashed { .. } => State::Crashed,
        }
    }

    /// What each channel that is still open is closed with. Its detail is also the sandbox's reason.
    pub fn close(&self) -> Close {
        let (reason, why) = match self {
            Self::Stopped { why } => (CloseReason::SandboxStopped, why.as_str()),
            Self::Crashed { why, .. } => (CloseReason::SandboxCrashed, why.as_str()),
            Self::Replaced => (CloseReason::SandboxRestored, "a snapshot replaced it"),
        };
        Close::new(reason, Side::Host).because(why)
    }

    /// The answer to a request that came too late.
    pub fn refusal(&self) -> Refusal {
        match self {
            Self::Crashed { code, .. } => Refusal::new(*code, self.close().detail),
            Self::Stopped { .. } | Self::Replaced => Refusal::new(Code::NotRunning, self.close().detail),
        }
    }
}
