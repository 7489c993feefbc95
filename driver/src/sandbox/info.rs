//! What berth reports. These are also the objects of its JSON output.

use std::collections::BTreeMap;

use berth_protocol::control::GuestUsage;
use berth_protocol::ledger::{Fate, Record};
use berth_vmm::control::Counters;
use serde::{Deserialize, Serialize};

use super::spec::Spec;
use crate::{ChannelKind, ChannelState, Close, CloseReason, Engine, Name, Network, Port, ProcessId, Side, Volume};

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

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// The part of a sandbox's description that its keeper changes.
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
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SandboxInfo {
    pub name: Name,
    pub state: State,
    pub reason: Option<String>,
    pub generation: u64,
    pub engine: Option<Engine>,
    pub image: String,
    pub keeper_pid: Option<i32>,
    pub vmm_pid: Option<i32>,
    pub created_at: String,
    pub command: Option<Vec<String>>,
    pub cpus: u8,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub ports: Vec<Port>,
    pub volumes: Vec<Volume>,
    pub network: Network,
    pub labels: BTreeMap<String, String>,
}

impl SandboxInfo {
    pub(crate) fn new(spec: Spec, status: Status) -> Self {
        let (Status { state, reason, generation, engine, keeper_pid, vmm_pid, ports }, options) =
            (status, spec.options);
        Self {
            name: spec.name,
            state,
            reason,
            generation,
            engine,
            image: spec.image,
            keeper_pid,
            vmm_pid,
            created_at: spec.created_at,
            command: options.main.map(|main| main.argv),
            cpus: options.cpus,
            memory_bytes: options.memory,
            disk_bytes: options.disk,
            ports,
            volumes: options.volumes,
            network: options.network,
            labels: options.labels,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProcessState {
    Running,
    Exited,
    Lost,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProcessInfo {
    pub id: ProcessId,
    pub pid: Option<u32>,
    pub command: Vec<String>,
    pub generation: u64,
    pub state: ProcessState,
    pub exit_code: Option<u8>,
    pub signal: Option<u8>,
    pub timed_out: bool,
    pub oom_killed: bool,
    pub stdout_bytes: u64,
    pub stderr_bytes: u64,
}

impl From<&Record> for ProcessInfo {
    fn from(record: &Record) -> Self {
        let (state, status) = match record.fate {
            Fate::Running => (ProcessState::Running, Default::default()),
            Fate::Exited(exit) => (ProcessState::Exited, exit.status),
            Fate::Lost => (ProcessState::Lost, Default::default()),
        };
        Self {
            id: record.id.clone(),
            pid: record.pid,
            command: record.command.clone(),
            generation: record.generation,
            state,
            exit_code: status.exit_code,
            signal: status.signal,
            timed_out: status.timed_out,
            oom_killed: status.oom_killed,
            stdout_bytes: record.written.stdout,
            stderr_bytes: record.written.stderr,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ChannelInfo {
    /// `GENERATION.NUMBER`.
    pub id: String,
    pub kind: ChannelKind,
    pub process: Option<ProcessId>,
    /// The port, address, path or SSH request that it leads to.
    pub target: Option<String>,
    /// The SSH connection that it runs inside.
    pub parent: Option<String>,
    /// For egress: the name that the guest had looked up, and the rule that decided.
    pub name: Option<String>,
    pub rule: Option<String>,
    pub generation: u64,
    pub state: ChannelState,
    pub reason: Option<CloseReason>,
    pub detail: Option<String>,
    pub closed_by: Option<Side>,
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub opened_at: String,
    pub closed_at: Option<String>,
}

impl ChannelInfo {
    pub(crate) fn close(&mut self, close: &Close, at: Option<String>) {
        (self.state, self.reason, self.closed_by, self.closed_at) =
            (ChannelState::Closed, Some(close.reason), Some(close.by), at);
        self.detail = Some(close.detail.clone()).filter(|detail| !detail.is_empty());
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub time: String,
    #[serde(flatten)]
    pub what: Happening,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Happening {
    Sandbox { generation: u64, state: State, reason: Option<String> },
    ChannelOpened(ChannelInfo),
    ChannelClosed(ChannelInfo),
    ProcessEnded(ProcessInfo),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// Absent while the guest cannot answer.
    pub guest: Option<GuestUsage>,
    pub machine: Option<Counters>,
    pub open_channels: usize,
    pub running_processes: usize,
    /// What the sandbox's disk takes on the host.
    pub host_disk_bytes: u64,
    /// From the keeper's start until the guest was ready.
    pub boot_millis: u64,
    pub from_template: bool,
}
