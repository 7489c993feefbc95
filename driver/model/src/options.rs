//! What a user asks of a new sandbox.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;

use berth_protocol::{Code, Fixtures, ProcessSpec};
use serde::{Deserialize, Serialize};

use crate::engine::{Engine, EngineChoice};
use crate::error::{Error, Result};
use crate::expiry::{Expiry, OnExpire};
use crate::limit::Limit;
use crate::log_level::LogLevel;
use crate::mounts::{self, NamedVolume, Tmpfs};
use crate::name::Name;
use crate::network::{MAX_SECRETS, Network, Policy, Proxy, Rule, Secret};
use crate::pod::Pod;
use crate::port::Port;
use crate::volume::Volume;

const MIB: u64 = 1 << 20;
const MAX_CPUS: u8 = 32;
const MIN_MEMORY: u64 = 128 * MIB;
const MEMORY_PER_FURTHER_CPU: u64 = 2 * MIB;
const DISK_SIZES: RangeInclusive<u64> = 16 * MIB..=4 << 40;
const DEFAULT_KEPT_OUTPUT: u64 = 256 * MIB;
const MAX_ENVIRONMENT: usize = 1 << 20;
/// The folders that each boot mounts on, the files that it writes, and one that an SSH login does.
#[rustfmt::skip]
const INJECTED: [&str; 8] = [
    "/dev", "/proc", "/sys", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/etc/mtab",
    "/etc/profile.d/00-berth-path.sh",
];
/// Programs that work only as PID 1, beside systemd under any path.
const INIT_PROGRAMS: [&str; 4] = ["/init", "/sbin/init", "/usr/sbin/init", "/usr/local/sbin/init"];
const MAX_AUTHORITIES: usize = 384 << 10;

/// A number of CPUs, which need not be whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "f64", into = "f64")]
pub struct Cpus {
    thousandths: u32,
}

impl TryFrom<f64> for Cpus {
    type Error = Error;

    fn try_from(number: f64) -> Result<Self> {
        if !(0.01..=f64::from(MAX_CPUS)).contains(&number) {
            return Err(Error::invalid(format!("a sandbox has 1 to {MAX_CPUS} CPUs, or a part of one from 0.01")));
        }
        Ok(Self { thousandths: (number * 1000.0).round() as u32 })
    }
}

impl From<Cpus> for f64 {
    fn from(cpus: Cpus) -> Self {
        f64::from(cpus.thousandths) / 1000.0
    }
}

impl FromStr for Cpus {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.trim().parse::<f64>().map_err(|_| Error::invalid("write a number such as 2 or 0.5"))?.try_into()
    }
}

/// What can change only between boots.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub cpus: Cpus,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Options {
    /// Random if unset.
    pub name: Option<Name>,
    pub cpus: u8,
    pub memory: u64,
    pub disk: u64,
    /// These three are on top of the image's.
    pub env: Vec<(String, String)>,
    pub workdir: Option<String>,
    pub user: Option<String>,
    pub hostname: Option<String>,
    pub ports: Vec<Port>,
    /// The shares.
    pub volumes: Vec<Volume>,
    pub network: Network,
    pub labels: BTreeMap<String, String>,
    pub engine: EngineChoice,
    pub kernel: Option<PathBuf>,
    /// Uses no boot template.
    pub cold: bool,
    /// Started at each boot. The sandbox stops when it exits.
    pub main: Option<ProcessSpec>,
    /// What the main process gets on a stop, instead of the image's choice.
    pub stop_signal: Option<u8>,
    /// Removes the sandbox when it ends.
    pub auto_remove: bool,
    /// Stops the sandbox when the handle that booted it, and every clone of that, is gone.
    pub tethered: bool,
    pub fixtures: Fixtures,
    /// Host files that are copied into the guest at each boot, before the main process starts.
    pub uploads: Vec<(PathBuf, String)>,
    /// The level of the keeper's log at every start, whatever the setting is then.
    pub log_level: Option<LogLevel>,
    /// How much of its processes' output the host keeps, if not the default.
    pub keep_output: Option<u64>,
    pub expiry: Expiry,
    pub named_volumes: Vec<NamedVolume>,
    pub tmpfs: Vec<Tmpfs>,
    /// What the processes may use together, in thousandths of a CPU, if that is less than all of `cpus`.
    pub cpu_quota: Option<u32>,
    pub shm_size: Option<u64>,
    pub limits: Vec<Limit>,
    /// Only what is mounted on the root can be written.
    pub read_only: bool,
    /// The servers that the keeper asks for the guest, instead of the setting's.
    pub dns: Vec<IpAddr>,
    /// Empty for the host's, and a lone dot for none.
    pub dns_search: Vec<String>,
    /// Each wins over all that `network` allows.
    pub deny: Vec<Rule>,
    pub proxy: Option<Proxy>,
    pub secrets: Vec<Secret>,
    /// Who may vouch for the secrets' hosts beside the host's authorities, in PEM.
    pub secret_authorities: String,
    /// The same, and the guest trusts these too.
    pub authorities: String,
    /// Whether the agent is PID 1 to the workload, and not the main process. If unset, that follows from the command.
    pub init: Option<bool>,
    /// With it, files in shares have on the host the owners that they have in the guest.
    pub pod: Option<Pod>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            name: None,
            cpus: 1,
            memory: 512 * MIB,
            disk: 4096 * MIB,
            env: Vec::new(),
            workdir: None,
            user: None,
            hostname: None,
            ports: Vec::new(),
            volumes: Vec::new(),
            network: Network::public(),
            labels: BTreeMap::new(),
            engine: EngineChoice::Auto,
            kernel: None,
            cold: false,
            main: None,
            stop_signal: None,
            auto_remove: false,
            tethered: false,
            fixtures: Fixtures::default(),
            uploads: Vec::new(),
            log_level: None,
            keep_output: None,
            expiry: Expiry::default(),
            named_volumes: Vec::new(),
            tmpfs: Vec::new(),
            cpu_quota: None,
            shm_size: None,
            limits: Vec::new(),
            read_only: false,
            dns: Vec::new(),
            dns_search: Vec::new(),
            deny: Vec::new(),
            proxy: None,
            secrets: Vec::new(),
            secret_authorities: String::new(),
            authorities: String::new(),
            init: None,
            pod: None,
        }
    }
}

impl Options {
    pub fn kept_output(&self) -> u64 {
        self.keep_output.unwrap_or(DEFAULT_KEPT_OUTPUT)
    }

    pub fn policy(&self) -> Policy {
        Policy { network: self.network.clone(), deny: self.deny.clone() }
    }

    pub fn uses_udp(&self) -> bool {
        self.network.allow.iter().chain(&self.deny).any(Rule::is_udp)
            || self.ports.iter().any(|port| !port.transport.is_tcp())
    }

    pub fn main_is_init(&self) -> bool {
        let Some(program) = self.main.as_ref().and_then(|main| main.argv.first()) else { return false };
        let needs_it = INIT_PROGRAMS.contains(&program.as_str()) || program.rsplit('/').next() == Some("systemd");
        self.init.map_or(needs_it, |init| !init)
    }

    pub fn shape(&self) -> Shape {
        let cpus = Cpus { thousandths: self.cpu_quota.unwrap_or(u32::from(self.cpus) * 1000) };
        Shape { cpus, memory_bytes: self.memory, disk_bytes: self.disk }
    }

    pub fn set_cpus(&mut self, Cpus { thousandths }: Cpus) {
        self.cpus = thousandths.div_ceil(1000) as u8;
        self.cpu_quota = (thousandths % 1000 != 0).then_some(thousandths);
    }

    /// Whether something that outlasts the sandbox may be owed its writes.
    pub fn writes_elsewhere(&self) -> bool {
        !self.volumes.is_empty() || self.named_volumes.iter().any(|volume| !volume.read_only)
    }

    /// The paths in the guest at which berth has put something, and which so are no part of a commit.
    pub fn injected(&self) -> Vec<String> {
        let fixtures = &self.fixtures;
        let mut paths = Vec::from(INJECTED);
        paths.extend(self.volumes.iter().map(|share| share.guest.as_str()));
        paths.extend(self.named_volumes.iter().map(|volume| volume.guest.as_str()));
        paths.extend(self.tmpfs.iter().map(|tmpfs| tmpfs.guest.as_str()));
        paths.extend(self.pod.iter().flat_map(|pod| &pod.copies).map(|copy| copy.guest.as_str()));
        paths.extend(self.uploads.iter().map(|(_, destination)| destination.as_str()));
        paths.extend(fixtures.tmpfs.iter().map(|(folder, _)| folder.as_str()));
        paths.extend(fixtures.links.iter().map(|(path, _)| path.as_str()));
        paths.extend(fixtures.files.iter().map(|file| file.path.as_str()));
        paths.into_iter().map(|path| mounts::target(path).display().to_string()).collect()
    }

    /// Why a sandbox of these takes no snapshot with its memory, with the remedy.
    pub fn obstacle_to_snapshots(&self, engine: Engine) -> Option<&'static str> {
        if self.pod.is_some() {
            Some(Pod::NO_SNAPSHOTS)
        } else if engine != Engine::Kvm {
            Some("the emulated engine takes no snapshots of memory; use --disk-only, or a host with KVM")
        } else if !self.volumes.is_empty() {
            Some("a sandbox with a shared folder takes no snapshots of memory; use --disk-only, or `berth cp` for -v")
        } else if !self.named_volumes.is_empty() {
            Some("a sandbox with a volume takes no snapshots of memory, which the volume would outrun; use --disk-only")
        } else {
            None
        }
    }

    /// Why a sandbox of these cannot be suspended, with the remedy.
    pub fn obstacle_to_suspending(&self, engine: Engine) -> Option<&'static str> {
        if self.pod.is_some() {
            Some(Pod::NO_SNAPSHOTS)
        } else if engine != Engine::Kvm {
            Some("the emulated engine cannot save a sandbox's memory; stop it instead, or use a host with KVM")
        } else if !self.volumes.is_empty() {
            Some("a sandbox with a shared folder cannot be suspended; use a volume or `berth cp` instead")
        } else if self.auto_remove || self.tethered {
            Some("a sandbox that ends with its client or is then removed cannot be suspended; use --name, and no --rm")
        } else {
            None
        }
    }

    /// Whether what is to happen on expiry can.
    pub fn check_expiry(&self, engine: Engine) -> Result {
        match self.obstacle_to_suspending(engine) {
            Some(why) if self.expiry.action == OnExpire::Suspend => {
                Err(Error::new(Code::Unsupported, format!("--on-expire suspend cannot work: {why}")))
            }
            _ => Ok(()),
        }
    }

    /// Whether a sandbox can be made of these, on a host with `host_memory` bytes.
    pub fn check(&self, host_memory: u64) -> Result {
        if !(1..=MAX_CPUS).contains(&self.cpus) {
            return Err(Error::invalid(format!("a sandbox has 1 to {MAX_CPUS} CPUs; change --cpus")));
        }
        self.check_memory(host_memory)?;
        if !DISK_SIZES.contains(&self.disk) {
            return Err(Error::invalid("a sandbox's disk has 16M to 4T; change --disk"));
        }
        let environment: usize = self.env.iter().map(|(name, value)| name.len() + value.len()).sum();
        if environment > MAX_ENVIRONMENT {
            return Err(Error::invalid("the environment exceeds the limit of 1 MiB; pass large values in files"));
        }
        if let Some(path) = &self.workdir
            && !path.starts_with('/')
        {
            return Err(Error::invalid(format!("the working folder {path:?} is not absolute; begin it with /")));
        }
        if self.read_only && !self.uploads.is_empty() {
            return Err(Error::invalid("nothing can be uploaded to a read-only root; leave one of them out"));
        }
        if self.shm_size == Some(0) {
            return Err(Error::invalid("--shm-size must be more than nothing"));
        }
        self.dns_search.iter().try_for_each(|domain| crate::text::host_name(domain).map(drop))?;
        if self.init == Some(false) && self.main.is_none() {
            return Err(Error::invalid("--init=false needs a main process; use `berth run -d`"));
        }
        self.check_secrets()?;
        self.expiry.check()?;
        mounts::check(&self.volumes, &self.named_volumes, &self.tmpfs)
    }

    fn check_secrets(&self) -> Result {
        if self.secrets.len() > MAX_SECRETS {
            return Err(Error::new(Code::LimitReached, format!("a sandbox has at most {MAX_SECRETS} secrets")));
        }
        for (position, Secret { name, .. }) in self.secrets.iter().enumerate() {
            if self.secrets[..position].iter().any(|earlier| earlier.name == *name) {
                return Err(Error::invalid(format!("the secret {name} is given twice; write {name}@HOST,HOST")));
            }
        }
        if self.authorities.len() + self.secret_authorities.len() > MAX_AUTHORITIES {
            let why = "the authorities exceed the limit of 384 KiB; leave out the public ones";
            return Err(Error::new(Code::LimitReached, why));
        }
        Ok(())
    }

    /// For a new sandbox. Later, its network may be closed while its secrets stay.
    pub fn check_new_secrets(&self) -> Result {
        let policy = self.policy();
        let others = self.env.iter().filter(|(name, _)| self.secrets.iter().all(|secret| secret.name != *name));
        let argv = self.main.iter().flat_map(|main| &main.argv);
        let texts = others.map(|(name, value)| (name.as_str(), value)).chain(argv.map(|word| ("the command", word)));
        for secret in &self.secrets {
            secret.check(&policy)?;
            if let Some((place, _)) = texts.clone().find(|(_, text)| secret.value.is_in(text)) {
                let name = &secret.name;
                return Err(Error::invalid(format!(
                    "{place} has the value of the secret {name}, which the guest would get; have the guest use ${name}"
                )));
            }
        }
        Ok(())
    }

    /// The value of a secret may have been given as a variable too, and must go no further.
    pub fn drop_secret_variables(&mut self) {
        self.env.retain(|(name, _)| self.secrets.iter().all(|secret| secret.name != *name));
    }

    fn check_memory(&self, host_memory: u64) -> Result {
        let needed = MIN_MEMORY + u64::from(self.cpus - 1) * MEMORY_PER_FURTHER_CPU;
        if self.memory < needed {
            return Err(Error::invalid(format!(
                "{} MiB is too little memory for {} CPUs; give --memory at least {}M",
                self.memory / MIB,
                self.cpus,
                needed / MIB
            )));
        }
        if self.memory > host_memory {
            let host_mib = host_memory / MIB;
            return Err(Error::invalid(format!("this host has only {host_mib} MiB of memory; give --memory less")));
        }
        Ok(())
    }
}

/// What becomes of a process whose client is killed or loses its channel.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnDisconnect {
    #[default]
    Keep,
    Kill,
}
