//! The messages and state machines that berth's host and guest share. No I/O and no clock.
//!
//! `docs/channels.md` describes the protocol and its guarantees.

pub mod accounts;
mod channel;
mod close;
mod code;
mod control;
mod exec;
mod file_reports;
mod files;
mod frame;
mod hello;
mod message;
mod output;
mod pod;
mod process;
mod progress;
mod refusal;
pub mod shares;
mod table;
mod version;

use std::net::{Ipv4Addr, Ipv6Addr};

pub use channel::{Channel, ChannelKind, ChannelState};
pub use close::{Close, CloseReason, MAX_DETAIL, Side, clip};
pub use code::Code;
pub use control::{
    Account, Answer, Extra, Fixtures, GuestFile, GuestUsage, Notice, Order, ProcessReport, Question, Session,
    SessionStart, Setup, ShareMount, TaskReport, Trust,
};
pub use exec::{
    Attached, BadProcessId, Exit, ExitStatus, Offsets, PerStream, Position, ProcessId, ProcessSpec, Stream, View,
    WindowSize,
};
pub use file_reports::{FileEntry, FileEvent, FileKind, FileReport, MAX_LISTED};
pub use files::{FileAction, FileJob, UserAttributes};
pub use frame::{Frame, FrameError, HEADER_LEN, MAX_DATA};
pub use hello::Hello;
pub use message::{CopyJob, Message, Request};
pub use pod::{Access, CapabilitySets, Copied, CopyChange, Listening, MAX_LISTENING, MAX_RETURNED, Privileges};
pub use process::{NextInput, Process, ReaderId, resolve_position};
pub use progress::{ProcessEvent, Progress};
pub use refusal::Refusal;
pub use table::{KEPT_PER_STREAM, Key, Table, budget_for};
pub use version::{Capability, OLDEST_VERSION, Protocol};

/// The vsock port on which the agent takes channels, and on which the host takes the control link.
pub const VSOCK_PORT: u32 = 1024;

/// The name and address under which a guest reaches the host's loopback.
pub const HOST_ALIAS: &str = "host.berth.internal";
pub const HOST_ALIAS_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 168, 127, 254);

/// The addresses of the guest's `eth0`.
pub const GUEST_IPV4: Ipv4Addr = Ipv4Addr::new(192, 168, 127, 2);
pub const GUEST_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd62, 0x6572, 0x7468, 0, 0, 0, 0, 2);

/// Where distributions keep all the authorities that they trust, in PEM.
pub const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// The SSH login that stands for the sandbox's own user.
pub const DEFAULT_LOGIN: &str = "berth";

/// The variable by which an SSH client names a session.
pub const SESSION_VARIABLE: &str = "BERTH_SESSION";

/// Connection attempts of one guest that may await the keeper's verdict.
pub const MAX_PENDING_DIALS: usize = 256;
/// DNS queries of one guest that may await their answers.
pub const MAX_PENDING_QUERIES: usize = 64;

/// On the kernel's command line, it tells the agent that the guest is to be saved as a template.
pub const TEMPLATE_OPTION: &str = "berth.template";
/// In the file of a kernel, it stands between the ELF file and the table of its relocations.
pub const RELOCATIONS_MARK: &str = "berth relocations\n";
