//! What berth reports, in terms of the released types. These are also the objects of its JSON output.

use std::collections::BTreeMap;

use berth_model::{ChannelState, Engine, MachineCounters, ProcessId, ProcessState, Side};
use berth_protocol::GuestUsage;
use serde::{Deserialize, Serialize};

use crate::released::channel::{ChannelKind, CloseReason};
use crate::released::name::Name;
use crate::released::network::{Network, Port, Rule};
use crate::released::options::Volume;
use crate::released::state::State;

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
    /// It is stopped with its memory saved.
    #[serde(default)]
    pub suspended: bool,
    /// When its time to live will have passed.
    #[serde(default)]
    pub expires_at: Option<String>,
    #[serde(default)]
    pub deny: Vec<Rule>,
    /// Without its login.
    #[serde(default)]
    pub proxy: Option<String>,
    /// `ports` has those of TCP.
    #[serde(default)]
    pub udp_ports: Vec<Port>,
    /// Each secret's name, with the hosts that it is for.
    #[serde(default)]
    pub secret_hosts: BTreeMap<String, Vec<Rule>>,
}

impl From<berth_model::SandboxInfo> for SandboxInfo {
    fn from(inner: berth_model::SandboxInfo) -> Self {
        let (ports, udp_ports): (Vec<_>, Vec<_>) = inner.ports.into_iter().partition(|port| port.transport.is_tcp());
        let hosts = |secret: berth_model::Secret| (secret.name, secret.hosts.into_iter().map(Rule).collect());
        Self {
            name: Name(inner.name),
            state: inner.state.into(),
            reason: inner.reason,
            generation: inner.generation,
            engine: inner.engine,
            image: inner.image,
            keeper_pid: inner.keeper_pid,
            vmm_pid: inner.vmm_pid,
            created_at: inner.created_at,
            command: inner.command,
            cpus: inner.cpus,
            memory_bytes: inner.memory_bytes,
            disk_bytes: inner.disk_bytes,
            ports: ports.into_iter().map(Into::into).collect(),
            udp_ports: udp_ports.into_iter().map(Into::into).collect(),
            secret_hosts: inner.secrets.into_iter().map(hosts).collect(),
            volumes: inner.volumes.into_iter().map(Into::into).collect(),
            network: inner.network.into(),
            labels: inner.labels,
            suspended: inner.suspended,
            expires_at: inner.expires_at,
            deny: inner.deny.into_iter().map(Rule).collect(),
            proxy: inner.proxy,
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

impl From<berth_model::ChannelInfo> for ChannelInfo {
    fn from(inner: berth_model::ChannelInfo) -> Self {
        Self {
            id: inner.id,
            kind: inner.kind.into(),
            process: inner.process,
            target: inner.target,
            parent: inner.parent,
            name: inner.name,
            rule: inner.rule,
            generation: inner.generation,
            state: inner.state,
            reason: inner.reason.map(Into::into),
            detail: inner.detail,
            closed_by: inner.closed_by,
            bytes_in: inner.bytes_in,
            bytes_out: inner.bytes_out,
            opened_at: inner.opened_at,
            closed_at: inner.closed_at,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SnapshotInfo {
    pub name: Name,
    pub sandbox: Name,
    pub image: String,
    pub created_at: String,
    /// What its memory and disk take on the host.
    pub size_bytes: u64,
    #[serde(default)]
    pub disk_only: bool,
}

impl From<berth_model::SnapshotInfo> for SnapshotInfo {
    fn from(inner: berth_model::SnapshotInfo) -> Self {
        Self {
            name: Name(inner.name),
            sandbox: Name(inner.sandbox),
            image: inner.image,
            created_at: inner.created_at,
            size_bytes: inner.size_bytes,
            disk_only: inner.disk_only,
        }
    }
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

impl From<berth_model::ProcessInfo> for ProcessInfo {
    fn from(process: berth_model::ProcessInfo) -> Self {
        Self {
            id: process.id,
            pid: process.pid,
            command: process.command,
            generation: process.generation,
            state: process.state,
            exit_code: process.exit_code,
            signal: process.signal,
            timed_out: process.timed_out,
            oom_killed: process.oom_killed,
            stdout_bytes: process.stdout_bytes,
            stderr_bytes: process.stderr_bytes,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// Absent while the guest cannot answer.
    pub guest: Option<GuestUsage>,
    pub machine: Option<MachineCounters>,
    pub open_channels: usize,
    pub running_processes: usize,
    /// What the sandbox's disk takes on the host.
    pub host_disk_bytes: u64,
    /// From the keeper's start until the guest was ready.
    pub boot_millis: u64,
    pub from_template: bool,
}

impl From<berth_model::Stats> for Stats {
    fn from(stats: berth_model::Stats) -> Self {
        Self {
            guest: stats.guest,
            machine: stats.machine,
            open_channels: stats.open_channels,
            running_processes: stats.running_processes,
            host_disk_bytes: stats.host_disk_bytes,
            boot_millis: stats.boot_millis,
            from_template: stats.from_template,
        }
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
    Sandbox {
        generation: u64,
        state: State,
        reason: Option<String>,
    },
    ChannelOpened(ChannelInfo),
    ChannelClosed(ChannelInfo),
    ProcessEnded(ProcessInfo),
    /// The guest's kernel has killed `kills` of what `process` is or has started, for want of memory.
    OutOfMemory {
        generation: u64,
        process: Option<ProcessId>,
        kills: u64,
    },
}

impl From<berth_model::Event> for Event {
    fn from(event: berth_model::Event) -> Self {
        use berth_model::Happening as Inner;
        let what = match event.what {
            Inner::Sandbox { generation, state, reason } => {
                Happening::Sandbox { generation, state: state.into(), reason }
            }
            Inner::ChannelOpened(channel) => Happening::ChannelOpened(channel.into()),
            Inner::ChannelClosed(channel) => Happening::ChannelClosed(channel.into()),
            Inner::ProcessEnded(process) => Happening::ProcessEnded(process.into()),
            Inner::OutOfMemory { generation, process, kills } => Happening::OutOfMemory { generation, process, kills },
        };
        Self { time: event.time, what }
    }
}
