//! berth's plain data and rules, which every other part may use. Nothing here does I/O or reads a clock.
//!
//! These types may grow. What is stored has types of its own in `berth-store`, and what the library has released has
//! its own in `berth`.

pub mod call;
mod changes;
mod engine;
mod error;
mod event;
mod expiry;
mod info;
pub mod ledger;
mod limit;
mod log_level;
mod mounts;
mod name;
mod network;
mod options;
mod pod;
mod port;
mod spec;
mod status;
pub mod text;
mod transport;
mod volume;

pub use berth_protocol::{
    Account, Capability, CapabilitySets, ChannelKind, ChannelState, Close, CloseReason, Code, ExitStatus, Fixtures,
    GuestFile, HOST_ALIAS, HOST_ALIAS_ADDRESS, Offsets, Position, Privileges, ProcessEvent, ProcessId, ProcessSpec,
    Protocol, Refusal, Side, Stream, View, WindowSize,
};
pub use changes::Changes;
pub use engine::{Engine, EngineChoice, NoKvm};
pub use error::{Error, Result, at};
pub use event::{Event, Happening};
pub use expiry::{Expiry, OnExpire};
pub use info::{ChannelInfo, MachineCounters, ProcessInfo, ProcessState, SandboxInfo, SnapshotInfo, Stats};
pub use limit::Limit;
pub use log_level::LogLevel;
pub use mounts::{NamedVolume, Tmpfs};
pub use name::Name;
pub use network::{
    Login, MAX_PLACEHOLDER, Network, Policy, Proxy, ProxyKind, Rule, Secret, SecretValue, Verdict, is_public,
};
pub use options::{Cpus, OnDisconnect, Options, Shape};
pub use pod::{CopiedMount, Pod};
pub use port::{GuestPort, Port};
pub use spec::{DiskKind, ImageDefaults, Owner, Spec};
pub use status::{State, Status};
pub use transport::Transport;
pub use volume::Volume;
