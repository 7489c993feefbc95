//! How two peers of different builds agree on what to say.
//!
//! Every connection opens in the oldest version, with the opener's [`Protocol`] added where a peer of version 1 does
//! not look. From then on each side says only what both know, so agreeing costs no round trip.
//!
//! A version changes how something is said, and the newer side translates. A capability is something that an older
//! peer cannot do at all, so a request for it is refused by name.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Leads every `Open` frame. A peer that opens in a later one has given this one up, and is refused.
pub const OLDEST_VERSION: u16 = 1;
/// The version from which a refusal has a code.
pub const CODED_REFUSALS: u16 = 2;
const NEWEST_VERSION: u16 = CODED_REFUSALS;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Capability {
    /// The keeper writes a log.
    KeeperLog,
    /// The agent tells the keeper of the errors that it survives.
    AgentWarnings,
    /// The agent flushes its disk on request, and ends nothing for that.
    Flush,
    /// The agent lets the keeper read all that a process writes, also after its exit.
    Recording,
    /// An SSH session that has a name is a process, and outlives its connection.
    SshSessions,
    /// The agent takes the copy jobs that came after `Pack` and `Unpack`, and the keeper passes them on.
    Layers,
    /// The agent lists and signals all that a process has started, and tells of each kill for memory.
    ProcessTrees,
    /// The keeper takes new options, a new name and a suspension while it runs, and saves a disk by itself.
    Update,
    /// Keeper and agent carry UDP.
    Udp,
    /// The keeper takes secrets while it runs, and the agent a [`Trust`](crate::Trust).
    Secrets,
    /// Keeper and agent take a [`FileJob`](crate::FileJob).
    Files,
    /// A client can write a process's input without reading its output, and learn that it has arrived.
    Feeding,
    /// The keeper removes a sandbox whose lease has lapsed.
    Lease,
}

impl Capability {
    const ALL: [Self; 13] = [
        Self::KeeperLog,
        Self::AgentWarnings,
        Self::Flush,
        Self::Recording,
        Self::SshSessions,
        Self::Layers,
        Self::ProcessTrees,
        Self::Update,
        Self::Udp,
        Self::Secrets,
        Self::Files,
        Self::Feeding,
        Self::Lease,
    ];

    /// Those that a client can count on only if the agent has them too.
    pub const OF_BOTH: [Self; 7] =
        [Self::SshSessions, Self::Layers, Self::ProcessTrees, Self::Udp, Self::Secrets, Self::Files, Self::Feeding];

    pub fn name(self) -> &'static str {
        match self {
            Self::KeeperLog => "keeper_log",
            Self::AgentWarnings => "agent_warnings",
            Self::Flush => "flush",
            Self::Recording => "recording",
            Self::SshSessions => "ssh_sessions",
            Self::Layers => "layers",
            Self::ProcessTrees => "process_trees",
            Self::Update => "update",
            Self::Udp => "udp",
            Self::Secrets => "secrets",
            Self::Files => "files",
            Self::Feeding => "feeding",
            Self::Lease => "lease",
        }
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What a peer offers, or what two have agreed on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Protocol {
    /// The newest version that is spoken.
    pub version: u16,
    /// Names, so that a newer peer's can be read and passed over.
    pub capabilities: Vec<String>,
}

impl Default for Protocol {
    /// That of a peer which makes no offer.
    fn default() -> Self {
        Self { version: OLDEST_VERSION, capabilities: Vec::new() }
    }
}

impl Protocol {
    /// All that this build speaks.
    pub fn current() -> Self {
        Self { version: NEWEST_VERSION, capabilities: Capability::ALL.map(|known| known.name().into()).into() }
    }

    /// What this build has in common with a peer that offers `self`.
    pub fn agree(&self) -> Self {
        let shared = Capability::ALL.into_iter().filter(|known| self.has(*known));
        Self {
            version: self.version.clamp(OLDEST_VERSION, NEWEST_VERSION),
            capabilities: shared.map(|known| known.name().into()).collect(),
        }
    }

    pub fn has(&self, capability: Capability) -> bool {
        self.capabilities.iter().any(|name| name == capability.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peers_agree_on_the_older_version_and_the_shared_capabilities() {
        let newer = Protocol { version: 9, capabilities: vec!["teleport".into(), "keeper_log".into()] };
        assert_eq!(newer.agree(), Protocol { version: NEWEST_VERSION, capabilities: vec!["keeper_log".into()] });
        assert_eq!(Protocol::default().agree(), Protocol::default());
        assert_eq!(Protocol::current().agree(), Protocol::current());
    }
}
