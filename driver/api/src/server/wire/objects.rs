//! What the API reports.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, SystemTime};

use berth_client::image::Record;
use berth_client::{ChannelInfo, FileEntry, FileKind, ProcessInfo, SandboxInfo, SnapshotInfo, VolumeInfo, text};
use serde::Serialize;
use utoipa::ToSchema;

use super::options::{Mount, MountKind};

/// How the model's JSON spells a plain variant.
fn word(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().into()
}

fn words(items: &[impl ToString]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

#[derive(Serialize, ToSchema)]
pub struct Sandbox {
    name: String,
    /// Tells it from any other that has had its name.
    id: String,
    /// `starting`, `running`, `unresponsive`, `paused`, `stopping`, `stopped` or `crashed`.
    state: String,
    reason: Option<String>,
    /// It has stopped with its memory saved.
    suspended: bool,
    generation: u64,
    engine: Option<String>,
    image: String,
    created_at: String,
    /// Its main process.
    command: Option<Vec<String>>,
    cpus: f64,
    memory_bytes: u64,
    disk_bytes: u64,
    labels: BTreeMap<String, String>,
    ports: Vec<Port>,
    mounts: Vec<Mount>,
    network: Network,
    secrets: Vec<SecretUse>,
    ttl_seconds: Option<f64>,
    idle_seconds: Option<f64>,
    on_expire: String,
    expires_at: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Port {
    /// An address and a port.
    host: String,
    guest: u16,
    transport: String,
}

#[derive(Serialize, ToSchema)]
struct Network {
    public: bool,
    allow: Vec<String>,
    deny: Vec<String>,
}

#[derive(Serialize, ToSchema)]
struct SecretUse {
    name: String,
    hosts: Vec<String>,
    placeholder: String,
}

fn mounts(info: &SandboxInfo) -> Vec<Mount> {
    let mount = |kind, source, target: &String, read_only| Mount {
        kind,
        source: Some(source),
        target: target.clone(),
        read_only,
    };
    let shares =
        info.volumes.iter().map(|it| mount(MountKind::Bind, it.host.display().to_string(), &it.guest, it.read_only));
    let volumes =
        info.named_volumes.iter().map(|it| mount(MountKind::Volume, it.name.to_string(), &it.guest, it.read_only));
    shares.chain(volumes).collect()
}

impl From<SandboxInfo> for Sandbox {
    fn from(info: SandboxInfo) -> Self {
        let port = |it: &berth_client::Port| Port {
            host: it.host.to_string(),
            guest: it.guest,
            transport: word(it.transport),
        };
        let secret = |it: berth_client::Secret| SecretUse {
            hosts: words(&it.hosts),
            name: it.name,
            placeholder: it.placeholder,
        };
        Self {
            mounts: mounts(&info),
            name: info.name.to_string(),
            id: info.id,
            state: word(info.state),
            reason: info.reason,
            suspended: info.suspended,
            generation: info.generation,
            engine: info.engine.map(word),
            image: info.image,
            created_at: info.created_at,
            command: info.command,
            cpus: info.cpu_limit.unwrap_or(info.cpus.into()),
            memory_bytes: info.memory_bytes,
            disk_bytes: info.disk_bytes,
            labels: info.labels,
            ports: info.ports.iter().map(port).collect(),
            network: Network {
                public: info.network.public,
                allow: words(&info.network.allow),
                deny: words(&info.deny),
            },
            secrets: info.secrets.into_iter().map(secret).collect(),
            ttl_seconds: info.ttl_seconds,
            idle_seconds: info.idle_seconds,
            on_expire: word(info.on_expire),
            expires_at: info.expires_at,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Status {
    /// Once it has exited, either this or `signal` is set.
    exit_code: Option<u8>,
    signal: Option<u8>,
    timed_out: bool,
    oom_killed: bool,
}

impl From<berth_client::ExitStatus> for Status {
    fn from(berth_client::ExitStatus { exit_code, signal, timed_out, oom_killed }: berth_client::ExitStatus) -> Self {
        Self { exit_code, signal, timed_out, oom_killed }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Process {
    id: String,
    pid: Option<u32>,
    /// Cut to 512 bytes.
    command: Vec<String>,
    generation: u64,
    /// `running`, `exited` or `lost`.
    state: String,
    #[serde(flatten)]
    status: Status,
    stdout_bytes: u64,
    stderr_bytes: u64,
}

impl From<ProcessInfo> for Process {
    fn from(info: ProcessInfo) -> Self {
        Self {
            status: info.status().unwrap_or_default().into(),
            id: info.id.to_string(),
            pid: info.pid,
            command: info.command,
            generation: info.generation,
            state: word(info.state),
            stdout_bytes: info.stdout_bytes,
            stderr_bytes: info.stderr_bytes,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Channel {
    id: String,
    kind: String,
    process: Option<String>,
    target: Option<String>,
    parent: Option<String>,
    name: Option<String>,
    rule: Option<String>,
    generation: u64,
    state: String,
    reason: Option<String>,
    detail: Option<String>,
    closed_by: Option<String>,
    bytes_in: u64,
    bytes_out: u64,
    opened_at: String,
    closed_at: Option<String>,
}

impl From<ChannelInfo> for Channel {
    fn from(info: ChannelInfo) -> Self {
        Self {
            id: info.id,
            kind: word(info.kind),
            process: info.process.map(word),
            target: info.target,
            parent: info.parent,
            name: info.name,
            rule: info.rule,
            generation: info.generation,
            state: word(info.state),
            reason: info.reason.map(word),
            detail: info.detail,
            closed_by: info.closed_by.map(word),
            bytes_in: info.bytes_in,
            bytes_out: info.bytes_out,
            opened_at: info.opened_at,
            closed_at: info.closed_at,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Stats {
    /// Absent while the guest cannot answer.
    guest: Option<GuestUsage>,
    open_channels: usize,
    running_processes: usize,
    host_disk_bytes: u64,
    boot_millis: u64,
    from_template: bool,
}

#[derive(Serialize, ToSchema)]
struct GuestUsage {
    memory_total_bytes: u64,
    memory_available_bytes: u64,
    disk_total_bytes: u64,
    disk_used_bytes: u64,
    cpu_micros: u64,
    tasks: u64,
}

impl From<berth_client::Stats> for Stats {
    fn from(stats: berth_client::Stats) -> Self {
        Self {
            guest: stats.guest.map(|guest| GuestUsage {
                memory_total_bytes: guest.memory_total_bytes,
                memory_available_bytes: guest.memory_available_bytes,
                disk_total_bytes: guest.disk_total_bytes,
                disk_used_bytes: guest.disk_used_bytes,
                cpu_micros: guest.cpu_micros,
                tasks: guest.tasks,
            }),
            open_channels: stats.open_channels,
            running_processes: stats.running_processes,
            host_disk_bytes: stats.host_disk_bytes,
            boot_millis: stats.boot_millis,
            from_template: stats.from_template,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Snapshot {
    name: String,
    sandbox: String,
    image: String,
    created_at: String,
    size_bytes: u64,
    disk_only: bool,
}

impl From<SnapshotInfo> for Snapshot {
    fn from(SnapshotInfo { name, sandbox, image, created_at, size_bytes, disk_only }: SnapshotInfo) -> Self {
        Self { name: name.to_string(), sandbox: sandbox.to_string(), image, created_at, size_bytes, disk_only }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Image {
    name: String,
    id: String,
    size_bytes: u64,
    stored_at: String,
}

/// The last second of the year 9999, past which a time cannot be written.
const LATEST: Duration = Duration::from_secs(253_402_300_799);

fn timestamp(since_1970: Duration) -> String {
    text::timestamp(SystemTime::UNIX_EPOCH + since_1970.min(LATEST))
}

impl From<Record> for Image {
    fn from(record: Record) -> Self {
        let stored_at = timestamp(Duration::from_secs(record.stored_at));
        Self { name: record.name, id: record.id.to_string(), size_bytes: record.size, stored_at }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Volume {
    name: String,
    created_at: Option<String>,
    size_bytes: u64,
    host_bytes: u64,
    used_by: Vec<String>,
    held_by: Vec<String>,
}

impl From<VolumeInfo> for Volume {
    fn from(VolumeInfo { name, created_at, size_bytes, host_bytes, used_by, held_by, .. }: VolumeInfo) -> Self {
        Self { name, created_at, size_bytes, host_bytes, used_by, held_by }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Entry {
    name: String,
    path: String,
    /// `file`, `folder`, `link` or `other`.
    r#type: &'static str,
    size: u64,
    mode: u32,
    owner: String,
    group: String,
    /// A time before 1970 shows as that.
    modified_at: String,
    link_target: Option<String>,
}

impl From<FileEntry> for Entry {
    fn from(entry: FileEntry) -> Self {
        Self {
            name: Path::new(&entry.path).file_name().unwrap_or_default().to_string_lossy().into(),
            path: entry.path,
            r#type: match entry.kind {
                FileKind::File => "file",
                FileKind::Folder => "folder",
                FileKind::Link => "link",
                FileKind::Other => "other",
            },
            size: entry.size,
            mode: entry.mode,
            owner: entry.owner,
            group: entry.group,
            modified_at: timestamp(Duration::from_nanos(entry.modified_nanos.max(0) as u64)),
            link_target: entry.link_target,
        }
    }
}

/// A list as the API reports it.
pub fn all<T: From<U>, U>(items: Vec<U>) -> axum::Json<Vec<T>> {
    axum::Json(items.into_iter().map(T::from).collect())
}
