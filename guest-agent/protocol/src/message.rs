//! What is said on a channel.
//!
//! postcard numbers variants and fields by their order. So a new variant goes last, and no released one changes.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::control::{Answer, Notice, Order, Question};
use crate::exec::{Attached, Exit, ProcessId, ProcessSpec, Stream, View, WindowSize};
use crate::files::{FileAction, FileJob};
use crate::refusal::Refusal;
use crate::version::CODED_REFUSALS;

/// The keeper's `Open` frame to the agent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Starts the process unless `id` names one already, then attaches.
    Start {
        id: ProcessId,
        spec: ProcessSpec,
        view: View,
    },
    Attach {
        id: ProcessId,
        view: View,
    },
    /// An SSH connection. Keys travel with it, so that no snapshot of a guest decides who may log in.
    Ssh {
        channel: u64,
        host_seed: [u8; 32],
        authorized: [u8; 32],
    },
    /// A TCP connection to this port on the guest's loopback.
    Connect {
        port: u16,
    },
    /// The connection that a `Notice::Dial` asked for.
    Egress {
        dial: u32,
        to: SocketAddr,
    },
    Copy(CopyJob),
    /// Attaches, as after [`Message::Record`].
    Record {
        id: ProcessId,
    },
    /// As `Connect` and `Egress`, with one datagram in each frame. They need `Capability::Udp`.
    ConnectUdp {
        port: u16,
    },
    EgressUdp {
        dial: u32,
    },
    /// A TCP connection that has arrived in the pod. The guest's server sees it come from there.
    Accept {
        from: IpAddr,
        to: SocketAddr,
    },
    /// A flow that has arrived in the pod, for the socket that is bound to `to`.
    AcceptUdp {
        to: SocketAddr,
    },
}

/// One end of a copy, which speaks tar on its standard streams.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum CopyJob {
    Pack {
        source: Vec<u8>,
    },
    Unpack {
        destination: Vec<u8>,
    },
    // The rest need `Capability::Layers`.
    /// As `Unpack`, and all that is written belongs to `owner`, which is `USER[:GROUP]`.
    UnpackAs {
        destination: Vec<u8>,
        owner: String,
    },
    /// Unpacks any tar archive in a folder. Without `owner`, files have the archive's.
    Extract {
        destination: Vec<u8>,
        owner: Option<String>,
    },
    /// Packs what has changed against the image as an OCI layer, while every process stands still.
    Layer {
        left_out: Vec<String>,
    },
    /// Lists those changes. Each is `A`, `C` or `D`, a path and a zero byte.
    Diff {
        left_out: Vec<String>,
    },
    /// It needs `Capability::Files`.
    File(FileJob),
}

impl CopyJob {
    /// The path in the guest that it concerns.
    pub fn path(&self) -> &[u8] {
        match self {
            Self::Pack { source } => source,
            Self::Unpack { destination } | Self::UnpackAs { destination, .. } | Self::Extract { destination, .. } => {
                destination
            }
            Self::Layer { .. } | Self::Diff { .. } => b"/",
            Self::File(job) => job.path.as_bytes(),
        }
    }

    /// Whether every process stands still for it.
    pub fn freezes(&self) -> bool {
        matches!(self, Self::Layer { .. } | Self::Diff { .. })
    }

    pub fn takes_input(&self) -> bool {
        match self {
            Self::File(job) => {
                matches!(job.action, FileAction::Write { .. } | FileAction::Watch { .. } | FileAction::Extract)
            }
            _ => matches!(self, Self::Unpack { .. } | Self::UnpackAs { .. } | Self::Extract { .. }),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// A byte stream is open.
    Accepted,
    Attached(Attached),
    Refused(Refusal),
    /// The client will send no more input. A clean end, unlike a `Close`.
    InputEnd,
    /// The guest will send no more of this stream.
    OutputEnd(Stream),
    /// The client may send this many more bytes of input.
    Credit(u32),
    /// The process takes no more input.
    InputClosed,
    /// The client's own output is closed, and so the process's should be.
    CloseOutput(Stream),
    Resize(WindowSize),
    Exited(Exit),
    // The next five are said on the control link alone.
    Ask(u32, Box<Question>),
    /// The error is how version 1 declines.
    Answer(u32, Result<Answer, String>),
    Order(Order),
    Notice(Notice),
    /// The agent could not do what the question with this number asked. Since version 2.
    Declined(u32, Refusal),
    /// From the keeper, on a process's channel whose client has gone. The channel begins again with `Attached`, at the
    /// oldest bytes, and its `Exited` waits for the end of both streams. It needs `Capability::Recording`.
    Record,
    /// From a process's client. The channel finishes, which shows that all before this has arrived. It needs
    /// `Capability::Feeding`.
    Leave,
}

impl Message {
    /// The same message in words that a peer of `version` knows.
    pub fn for_version(self, version: u16) -> Self {
        if version >= CODED_REFUSALS {
            return self;
        }
        match self {
            Self::Refused(Refusal::Failed { message, .. }) => Self::Refused(Refusal::Other(message)),
            Self::Declined(number, refusal) => Self::Answer(number, Err(refusal.to_string())),
            other => other,
        }
    }
}
