//! What berth reports. These are also the objects of its JSON output, so a field is added but never changed.

use std::collections::BTreeMap;

use berth_protocol::{
    ChannelKind, ChannelState, Close, CloseReason, ExitStatus, GuestUsage, ProcessId, Protocol, Side,
};
use serde::{Deserialize, Serialize};

use crate::engine::Engine;
use crate::expiry::OnExpire;
use crate::ledger::{Fate, Record};
use crate::mounts::NamedVolume;
use crate::name::Name;
use crate::network::{Network, Rule, Secret, SecretValue};
use crate::options::Shape;
use crate::port::Port;
use crate::spec::Spec;
use crate::status::{State, Status};
use crate::volume::Volume;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SandboxInfo {
    /// Tells it from any other that has had its name.
    #[serde(skip)]
    pub id: String,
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
    pub keep_output_bytes: u64,
    pub ports: Vec<Port>,
    pub volumes: Vec<Volume>,
    pub network: Network,
    pub labels: BTreeMap<String, String>,
    /// What its last keeper speaks.
    pub protocol: Protocol,
    pub suspended: bool,
    pub named_volumes: Vec<NamedVolume>,
    pub ttl_seconds: Option<f64>,
    pub idle_seconds: Option<f64>,
    pub on_expire: OnExpire,
    pub expires_at: Option<String>,
    /// Set if its processes may use less than all of `cpus`.
    pub cpu_limit: Option<f64>,
    /// What it will have from its next boot, if that differs.
    pub next_shape: Option<Shape>,
    pub deny: Vec<Rule>,
    /// Without its login.
    pub proxy: Option<String>,
    /// Without their values.
    pub secrets: Vec<Secret>,
    /// Its main process is PID 1.
    pub main_is_init: bool,
}

impl SandboxInfo {
    pub fn new(spec: Spec, status: Status) -> Self {
        let spec = if status.state.has_ended() && !status.suspended { spec.at_next_boot() } else { spec };
        let options = spec.options;
        Self {
            suspended: status.suspended,
            main_is_init: options.main_is_init(),
            ttl_seconds: options.expiry.ttl.map(|time| time.as_secs_f64()),
            idle_seconds: options.expiry.idle.map(|time| time.as_secs_f64()),
            on_expire: options.expiry.action,
            // One that has ended has no keeper, but `prune` still removes it then.
            expires_at: status
                .expires_at
                .filter(|_| !status.state.has_ended() || options.expiry.action == OnExpire::Remove),
            cpu_limit: options.cpu_quota.map(|_| options.shape().cpus.into()),
            next_shape: spec.next_shape,
            keep_output_bytes: options.kept_output(),
            id: spec.id,
            name: spec.name,
            state: status.state,
            reason: status.reason,
            generation: status.generation,
            engine: status.engine,
            image: spec.image,
            keeper_pid: status.keeper_pid,
            vmm_pid: status.vmm_pid,
            created_at: spec.created_at,
            command: options.main.map(|main| main.argv),
            cpus: options.cpus,
            memory_bytes: options.memory,
            disk_bytes: options.disk,
            ports: status.ports,
            volumes: options.volumes,
            named_volumes: options.named_volumes,
            network: options.network,
            deny: options.deny,
            proxy: options.proxy.map(|proxy| proxy.to_string()),
            secrets: options
                .secrets
                .into_iter()
                .map(|secret| Secret { value: SecretValue::default(), ..secret })
                .collect(),
            labels: options.labels,
            protocol: status.protocol,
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

impl ProcessInfo {
    /// `None` unless it has exited.
    pub fn status(&self) -> Option<ExitStatus> {
        let Self { exit_code, signal, timed_out, oom_killed, .. } = *self;
        (self.state == ProcessState::Exited).then_some(ExitStatus { exit_code, signal, timed_out, oom_killed })
    }
}

impl From<&Record> for ProcessInfo {
    fn from(record: &Record) -> Self {
        let (state, status) = match record.fate {
            Fate::Running => (ProcessState::Running, ExitStatus::default()),
            Fate::Exited(exit) => (ProcessState::Exited, exit.status),
            Fate::Lost => (ProcessState::Lost, ExitStatus::default()),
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
    pub fn mark_closed(&mut self, close: &Close) {
        self.state = ChannelState::Closed;
        self.reason = Some(close.reason);
        self.closed_by = Some(close.by);
        self.detail = Some(close.detail.clone()).filter(|detail| !detail.is_empty());
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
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

/// What a machine has cost so far, in units that are the same on any host.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MachineCounters {
    /// Returns from `KVM_RUN` to the vmm.
    pub exits: u64,
    pub vsock_interrupts: u64,
    pub vsock_packets_in: u64,
    pub vsock_packets_out: u64,
    /// Reads, writes and waits of the vsock device.
    pub vsock_syscalls: u64,
    pub vsock_connections: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SnapshotInfo {
    pub name: Name,
    pub sandbox: Name,
    pub image: String,
    pub created_at: String,
    /// What its memory and disk take on the host.
    pub size_bytes: u64,
    pub disk_only: bool,
}
