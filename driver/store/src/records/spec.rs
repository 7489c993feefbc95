//! `spec.json`.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use berth_model::{
    Account, Cpus, DiskKind, EngineChoice, Expiry, Fixtures, GuestFile, ImageDefaults, Limit, LogLevel, Name,
    NamedVolume, Network, OnExpire, Options, Owner, Pod, ProcessSpec, Proxy, Rule, Shape, Spec, Tmpfs, Volume,
    WindowSize,
};
use serde::{Deserialize, Serialize};

use super::secret::SecretRecord;
use super::status::PortRecord;
use crate::format::Feature;

#[derive(Serialize, Deserialize)]
pub struct SpecRecord {
    id: String,
    name: Name,
    created_at: String,
    image: String,
    image_disk: String,
    host_seed: [u8; 32],
    owner: (u32, u32),
    options: OptionsRecord,
    #[serde(default)]
    image_defaults: Option<DefaultsRecord>,
    #[serde(default, skip_serializing_if = "is_default")]
    image_config: Option<String>,
    /// [`Feature::LayeredImage`].
    #[serde(default, skip_serializing_if = "is_default")]
    is_image_layered: bool,
    #[serde(default, with = "DiskKindRecord")]
    disk_kind: DiskKind,
    /// [`Feature::NextShape`].
    #[serde(default, skip_serializing_if = "is_default")]
    next_shape: Option<ShapeRecord>,
    /// [`Feature::Suspension`].
    #[serde(default, skip_serializing_if = "is_default")]
    guards_suspension: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "DiskKind", rename_all = "snake_case")]
enum DiskKindRecord {
    Fixed,
    Growable,
    Grown,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct ShapeRecord {
    cpus: Cpus,
    memory: u64,
    disk: u64,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct ExpiryRecord {
    ttl: Option<Duration>,
    idle: Option<Duration>,
    action: OnExpire,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct NamedVolumeRecord {
    name: Name,
    guest: String,
    read_only: bool,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct GuestOptionsRecord {
    /// Each folder with its options.
    tmpfs: Vec<(String, String)>,
    cpu_quota: Option<u32>,
    shm_size: Option<u64>,
    limits: Vec<Limit>,
    read_only: bool,
    dns: Vec<IpAddr>,
    dns_search: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct DefaultsRecord(#[serde(with = "ImageDefaultsRecord")] ImageDefaults);

#[derive(Serialize, Deserialize)]
#[serde(remote = "ImageDefaults")]
struct ImageDefaultsRecord {
    env: Vec<(String, String)>,
    workdir: Option<String>,
    user: Option<String>,
    stop_signal: Option<u8>,
}

#[derive(Serialize, Deserialize)]
struct OptionsRecord {
    name: Option<Name>,
    cpus: u8,
    memory: u64,
    disk: u64,
    env: Vec<(String, String)>,
    workdir: Option<String>,
    user: Option<String>,
    hostname: Option<String>,
    ports: Vec<PortRecord>,
    volumes: Vec<VolumeRecord>,
    #[serde(with = "NetworkRecord")]
    network: Network,
    labels: BTreeMap<String, String>,
    engine: EngineChoice,
    kernel: Option<PathBuf>,
    cold: bool,
    main: Option<MainRecord>,
    stop_signal: Option<u8>,
    auto_remove: bool,
    tethered: bool,
    #[serde(with = "FixturesRecord")]
    fixtures: Fixtures,
    uploads: Vec<(PathBuf, String)>,
    /// [`Feature::LogLevel`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    log_level: Option<LogLevel>,
    /// [`Feature::KeepOutput`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    keep_output: Option<u64>,
    /// [`Feature::Expiry`].
    #[serde(default, skip_serializing_if = "is_default")]
    expiry: ExpiryRecord,
    /// [`Feature::NamedVolumes`].
    #[serde(default, skip_serializing_if = "is_default")]
    named_volumes: Vec<NamedVolumeRecord>,
    /// [`Feature::GuestOptions`].
    #[serde(default, skip_serializing_if = "is_default")]
    guest: GuestOptionsRecord,
    /// [`Feature::Denials`].
    #[serde(default, skip_serializing_if = "is_default")]
    deny: Vec<Rule>,
    /// [`Feature::Proxy`].
    #[serde(default, skip_serializing_if = "is_default")]
    proxy: Option<Proxy>,
    /// [`Feature::Secrets`].
    #[serde(default, skip_serializing_if = "is_default")]
    secrets: Vec<SecretRecord>,
    /// [`Feature::Authorities`], as is the next.
    #[serde(default, skip_serializing_if = "is_default")]
    secret_authorities: String,
    #[serde(default, skip_serializing_if = "is_default")]
    authorities: String,
    /// [`Feature::Init`].
    #[serde(default, skip_serializing_if = "is_default")]
    init: Option<bool>,
    /// [`Feature::Pod`].
    #[serde(default, skip_serializing_if = "is_default")]
    pod: Option<Pod>,
    /// For [`Feature::Udp`].
    #[serde(skip)]
    uses_udp: bool,
}

#[derive(Serialize, Deserialize)]
struct VolumeRecord {
    host: PathBuf,
    guest: String,
    read_only: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Network")]
struct NetworkRecord {
    public: bool,
    allow: Vec<Rule>,
}

#[derive(Serialize, Deserialize)]
struct MainRecord(#[serde(with = "ProcessSpecRecord")] ProcessSpec);

#[derive(Serialize, Deserialize)]
#[serde(remote = "ProcessSpec")]
struct ProcessSpecRecord {
    argv: Vec<String>,
    env: Vec<(String, String)>,
    workdir: Option<String>,
    user: Option<String>,
    terminal: Option<WindowSize>,
    stdin: bool,
    timeout: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Fixtures")]
struct FixturesRecord {
    tmpfs: Vec<(String, u32)>,
    links: Vec<(String, String)>,
    account: Option<Account>,
    files: Vec<GuestFile>,
    hosts: Vec<String>,
    sysctls: Vec<(String, String)>,
    host_ports: Vec<u16>,
}

impl SpecRecord {
    /// What this record uses that format 1 lacks.
    pub fn features(&self) -> Vec<Feature> {
        let options = &self.options;
        let used = [
            (Feature::LogLevel, options.log_level.is_some()),
            (Feature::KeepOutput, options.keep_output.is_some()),
            (Feature::Expiry, !is_default(&options.expiry)),
            (Feature::NamedVolumes, !options.named_volumes.is_empty()),
            (Feature::GuestOptions, !is_default(&options.guest)),
            (Feature::Denials, !options.deny.is_empty()),
            (Feature::Proxy, options.proxy.is_some()),
            (Feature::Udp, options.uses_udp),
            (Feature::Secrets, !options.secrets.is_empty()),
            (Feature::Authorities, !options.authorities.is_empty() || !options.secret_authorities.is_empty()),
            (Feature::Init, options.init.is_some()),
            (Feature::Pod, options.pod.is_some()),
            (Feature::LayeredImage, self.is_image_layered),
            (Feature::NextShape, self.next_shape.is_some()),
            (Feature::Suspension, self.guards_suspension),
        ];
        used.into_iter().filter(|(_, is_used)| *is_used).map(|(feature, _)| feature).collect()
    }
}

impl From<Spec> for SpecRecord {
    fn from(spec: Spec) -> Self {
        let shape =
            |Shape { cpus, memory_bytes, disk_bytes }| ShapeRecord { cpus, memory: memory_bytes, disk: disk_bytes };
        Self {
            id: spec.id,
            name: spec.name,
            created_at: spec.created_at,
            image: spec.image,
            image_disk: spec.image_disk,
            host_seed: spec.host_seed,
            owner: (spec.owner.uid, spec.owner.gid),
            options: spec.options.into(),
            image_defaults: spec.image_defaults.map(DefaultsRecord),
            image_config: spec.image_config,
            is_image_layered: spec.is_image_layered,
            disk_kind: spec.disk_kind,
            next_shape: spec.next_shape.map(shape),
            guards_suspension: spec.guards_suspension,
        }
    }
}

impl From<SpecRecord> for Spec {
    fn from(record: SpecRecord) -> Self {
        let shape = |ShapeRecord { cpus, memory, disk }| Shape { cpus, memory_bytes: memory, disk_bytes: disk };
        Self {
            id: record.id,
            name: record.name,
            created_at: record.created_at,
            image: record.image,
            image_disk: record.image_disk,
            host_seed: record.host_seed,
            owner: Owner { uid: record.owner.0, gid: record.owner.1 },
            options: record.options.into(),
            image_defaults: record.image_defaults.map(|DefaultsRecord(defaults)| defaults),
            image_config: record.image_config,
            is_image_layered: record.is_image_layered,
            disk_kind: record.disk_kind,
            next_shape: record.next_shape.map(shape),
            guards_suspension: record.guards_suspension,
        }
    }
}

impl From<Options> for OptionsRecord {
    fn from(options: Options) -> Self {
        let volume = |Volume { host, guest, read_only }| VolumeRecord { host, guest, read_only };
        let named = |NamedVolume { name, guest, read_only }| NamedVolumeRecord { name, guest, read_only };
        let Expiry { ttl, idle, action } = options.expiry;
        Self {
            uses_udp: options.uses_udp(),
            name: options.name,
            cpus: options.cpus,
            memory: options.memory,
            disk: options.disk,
            env: options.env,
            workdir: options.workdir,
            user: options.user,
            hostname: options.hostname,
            ports: options.ports.into_iter().map(PortRecord::from).collect(),
            volumes: options.volumes.into_iter().map(volume).collect(),
            network: options.network,
            labels: options.labels,
            engine: options.engine,
            kernel: options.kernel,
            cold: options.cold,
            main: options.main.map(MainRecord),
            stop_signal: options.stop_signal,
            auto_remove: options.auto_remove,
            tethered: options.tethered,
            fixtures: options.fixtures,
            uploads: options.uploads,
            log_level: options.log_level,
            keep_output: options.keep_output,
            deny: options.deny,
            proxy: options.proxy,
            secrets: options.secrets.into_iter().map(Into::into).collect(),
            secret_authorities: options.secret_authorities,
            authorities: options.authorities,
            init: options.init,
            pod: options.pod,
            expiry: ExpiryRecord { ttl, idle, action },
            named_volumes: options.named_volumes.into_iter().map(named).collect(),
            guest: GuestOptionsRecord {
                tmpfs: options.tmpfs.into_iter().map(|Tmpfs { guest, options }| (guest, options)).collect(),
                cpu_quota: options.cpu_quota,
                shm_size: options.shm_size,
                limits: options.limits,
                read_only: options.read_only,
                dns: options.dns,
                dns_search: options.dns_search,
            },
        }
    }
}

impl From<OptionsRecord> for Options {
    fn from(record: OptionsRecord) -> Self {
        let volume = |VolumeRecord { host, guest, read_only }| Volume { host, guest, read_only };
        let named = |NamedVolumeRecord { name, guest, read_only }| NamedVolume { name, guest, read_only };
        let ExpiryRecord { ttl, idle, action } = record.expiry;
        Self {
            name: record.name,
            cpus: record.cpus,
            memory: record.memory,
            disk: record.disk,
            env: record.env,
            workdir: record.workdir,
            user: record.user,
            hostname: record.hostname,
            ports: record.ports.into_iter().map(Into::into).collect(),
            volumes: record.volumes.into_iter().map(volume).collect(),
            network: record.network,
            labels: record.labels,
            engine: record.engine,
            kernel: record.kernel,
            cold: record.cold,
            main: record.main.map(|MainRecord(main)| main),
            stop_signal: record.stop_signal,
            auto_remove: record.auto_remove,
            tethered: record.tethered,
            fixtures: record.fixtures,
            uploads: record.uploads,
            log_level: record.log_level,
            keep_output: record.keep_output,
            expiry: Expiry { ttl, idle, action },
            named_volumes: record.named_volumes.into_iter().map(named).collect(),
            tmpfs: record.guest.tmpfs.into_iter().map(|(guest, options)| Tmpfs { guest, options }).collect(),
            cpu_quota: record.guest.cpu_quota,
            shm_size: record.guest.shm_size,
            limits: record.guest.limits,
            read_only: record.guest.read_only,
            dns: record.guest.dns,
            dns_search: record.guest.dns_search,
            deny: record.deny,
            proxy: record.proxy,
            secrets: record.secrets.into_iter().map(Into::into).collect(),
            secret_authorities: record.secret_authorities,
            authorities: record.authorities,
            init: record.init,
            pod: record.pod,
        }
    }
}
