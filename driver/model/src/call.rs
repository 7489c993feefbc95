//! What a client says to a keeper.
//!
//! A keeper is launched with a [`Boot`]. Each connection to it opens with an [`Envelope`], as JSON. A call that opens
//! a channel goes on in the agent's protocol. Any other is answered with JSON in `Output` frames and a `Close`, or
//! with a refusal.
//!
//! Released clients and keepers pass over fields that they do not know. So a new field needs a default, and one that
//! must not be passed over needs a capability.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use berth_protocol::{CopyJob, Frame, FrameError, ProcessId, ProcessSpec, Protocol, View};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::changes::Changes;
use crate::engine::Engine;
use crate::log_level::LogLevel;
use crate::name::Name;
use crate::options::OnDisconnect;
use crate::port::Port;

/// The argument by which the `berth` program becomes a keeper. The next is a [`Boot`], as JSON.
pub const KEEPER_COMMAND: &str = "__keeper";
/// The same for a helper. An older program would take that for the sandbox itself, and refuses this.
pub const HELPER_COMMAND: &str = "__helper";

/// What a keeper is told besides its sandbox's files. It holds no secret, so it travels as an argument.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Boot {
    pub home: PathBuf,
    pub name: Name,
    pub generation: u64,
    pub engine: Engine,
    pub kernel: PathBuf,
    /// Empty for the host's own.
    pub resolvers: Vec<SocketAddr>,
    /// The folder of a snapshot to resume.
    pub snapshot: Option<PathBuf>,
    #[serde(default)]
    pub kind: BootKind,
    /// A new sandbox that fails to boot is removed.
    pub new: bool,
    #[serde(default)]
    pub log_level: LogLevel,
    /// The launcher's offer, for a failure that comes before its call is read.
    #[serde(default)]
    pub protocol: Protocol,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BootKind {
    #[default]
    Usual,
    /// The snapshot has no memory, so the guest boots from its disk.
    DiskOnly,
    /// Goes on from the sandbox's own suspension.
    Wake,
    /// Runs the helper of a sandbox that is not running.
    Helper,
}

/// The signals by which a client ends a keeper of any version, whether or not that can answer a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeeperSignal {
    /// Shut the guest down.
    Stop,
    /// End at once, because the sandbox is being removed.
    Remove,
    /// End at once, because a snapshot takes this generation's place.
    Replace,
}

impl From<KeeperSignal> for nix::sys::signal::Signal {
    fn from(signal: KeeperSignal) -> Self {
        match signal {
            KeeperSignal::Stop => Self::SIGTERM,
            KeeperSignal::Remove => Self::SIGUSR1,
            KeeperSignal::Replace => Self::SIGUSR2,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope<C = Call> {
    /// The sandbox's id and the generation that the caller means. No other may answer.
    pub sandbox: String,
    pub generation: u64,
    /// The caller's offer.
    #[serde(default)]
    pub protocol: Protocol,
    pub call: C,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    /// Answered once the sandbox has booted.
    Ready,
    /// From whoever launched the keeper: starts the main process.
    Main {
        view: View,
        on_disconnect: OnDisconnect,
    },
    /// `durable` if the caller chose the id, and so may ask again in a later generation.
    Start {
        id: ProcessId,
        durable: bool,
        spec: ProcessSpec,
        view: View,
        on_disconnect: OnDisconnect,
    },
    Attach {
        id: ProcessId,
        view: View,
    },
    Copy(CopyJob),
    Ssh {
        authorized: [u8; 32],
    },
    Connect {
        port: u16,
    },
    /// Listens for as long as the connection lasts.
    Forward(Port),
    Signal {
        id: ProcessId,
        signal: u8,
    },
    Status,
    Processes,
    Channels,
    Events,
    Stats,
    KernelLog,
    Pause(bool),
    Snapshot(PathBuf),
    Stop(Duration),
    /// These need `Capability::Update`.
    Update(Box<Changes>),
    Suspend,
    SnapshotDisk(PathBuf),
    /// These need `Capability::ProcessTrees`.
    Tasks,
    SignalTree {
        id: ProcessId,
        signal: u8,
    },
    /// Kills all of a process and frees its id.
    Retire(ProcessId),
    Process(ProcessId),
    /// Starts the sandbox's lease over, or ends it. It needs `Capability::Lease`.
    Lease(Option<Duration>),
    /// For tests of debug builds: ends a supervised task of the keeper or the agent.
    Sabotage {
        task: String,
        in_guest: bool,
        panic: bool,
    },
    /// A newer client's call, by its name.
    #[serde(skip)]
    Unknown(String),
}

/// How serde writes any variant of [`Call`].
#[derive(Deserialize)]
#[serde(untagged)]
enum AnyCall {
    Bare(String),
    WithFields(std::collections::BTreeMap<String, IgnoredAny>),
}

impl Envelope {
    pub fn new(sandbox: String, generation: u64, call: Call) -> Self {
        Self { sandbox, generation, protocol: Protocol::current(), call }
    }

    pub fn frame(&self) -> serde_json::Result<Frame> {
        Ok(Frame::Open(serde_json::to_vec(self)?.into()))
    }

    pub fn parse(frame: Frame) -> Result<Self, FrameError> {
        let Frame::Open(body) = frame else { return Err(FrameError::Unexpected) };
        if let Ok(envelope) = serde_json::from_slice(&body) {
            return Ok(envelope);
        }
        let Envelope { sandbox, generation, protocol, call } =
            serde_json::from_slice(&body).map_err(|_| FrameError::Malformed)?;
        // A peer that offers nothing new has no call that is new.
        if protocol.agree() == protocol {
            return Err(FrameError::Malformed);
        }
        let name = match call {
            AnyCall::Bare(name) => name,
            AnyCall::WithFields(variant) => variant.into_keys().next().ok_or(FrameError::Malformed)?,
        };
        Ok(Self { sandbox, generation, protocol, call: Call::Unknown(name) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(json: &'static str) -> Result<Envelope, FrameError> {
        Envelope::parse(Frame::Open(json.into()))
    }

    #[test]
    fn a_released_client_makes_no_offer() {
        let envelope = parse(r#"{"sandbox":"x","generation":1,"call":{"pause":true}}"#).unwrap();
        assert!(matches!(envelope.call, Call::Pause(true)));
        assert_eq!(envelope.protocol, Protocol::default());
    }

    #[test]
    fn a_newer_clients_call_is_known_by_name() {
        let json = r#"{"sandbox":"x","generation":1,"protocol":{"version":2,"capabilities":["fly"]},"call":{"fly":1}}"#;
        assert!(matches!(parse(json).unwrap().call, Call::Unknown(name) if name == "fly"));
        assert_eq!(parse(r#"{"sandbox":"x","generation":1,"call":"fly"}"#).unwrap_err(), FrameError::Malformed);
    }
}
