//! The part of a sandbox's description that its keeper changes.

use std::fmt;

use berth_protocol::Protocol;
use serde::{Deserialize, Serialize};

use crate::engine::Engine;
use crate::port::Port;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Starting,
    Running,
    Unresponsive,
    Paused,
    Stopping,
    #[default]
    Stopped,
    Crashed,
}

impl State {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Stopped | Self::Crashed)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub state: State,
    pub reason: Option<String>,
    pub generation: u64,
    pub engine: Option<Engine>,
    pub keeper_pid: Option<i32>,
    pub vmm_pid: Option<i32>,
    /// With the host ports that were picked.
    pub ports: Vec<Port>,
    /// The keeper's offer to its clients.
    #[serde(default)]
    pub protocol: Protocol,
    /// When its `--ttl` will have passed.
    #[serde(default)]
    pub expires_at: Option<String>,
    /// It has stopped with its memory saved. That is not stored, but seen from its folder.
    #[serde(default)]
    pub suspended: bool,
}

impl Status {
    /// The reason for a generation that ended with no word from its keeper.
    pub const KEEPER_DIED: &str = "the keeper died";
    /// How the reason ends for a stop that has failed. A keeper of protocol 1 calls that sandbox stopped.
    pub const NOT_FLUSHED: &str = "so its disk was not flushed";
    /// How the reason ends for a sandbox that has reached its deadline.
    pub const TOO_LATE: &str = "had passed";
    /// The reason, or its end, for a sandbox that waits for room.
    pub const HELD: &str = "the host's disk is full, so the sandbox's writes wait; make room under BERTH_HOME";

    pub const SUSPENDED: &str = "it was suspended";

    /// The same generation once it has ended, with no processes and no ports.
    pub fn ended(self, state: State, reason: String) -> Self {
        Self { state, reason: Some(reason), keeper_pid: None, vmm_pid: None, ports: Vec::new(), ..self }
    }
}
