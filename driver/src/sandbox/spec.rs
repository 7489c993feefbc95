//! What a sandbox is made of. It is fixed when the sandbox is created.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use berth_image::{Digest, Image};
use berth_protocol::accounts;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, invalid};
use crate::{EngineChoice, Fixtures, Name, Network, ProcessSpec, Settings, text};

const MIN_MEMORY: u64 = 128 << 20;
const DISK_SIZES: std::ops::RangeInclusive<u64> = 16 << 20..=4 << 40;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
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
}

impl From<&Settings> for Options {
    fn from(settings: &Settings) -> Self {
        Self {
            name: None,
            cpus: settings.cpus,
            memory: settings.memory,
            disk: settings.disk,
            env: Vec::new(),
            workdir: None,
            user: None,
            hostname: None,
            ports: Vec::new(),
            volumes: Vec::new(),
            network: settings.net.clone(),
            labels: BTreeMap::new(),
            engine: settings.engine,
            kernel: None,
            cold: false,
            main: None,
            stop_signal: None,
            auto_remove: false,
            tethered: false,
            fixtures: Fixtures::default(),
            uploads: Vec::new(),
        }
    }
}

/// A host address that leads to a port in the guest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    pub host: SocketAddr,
    pub guest: u16,
}

impl FromStr for Port {
    type Err = Error;

    /// `[[ADDRESS:]HOST_PORT:]GUEST_PORT`.
    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let mut parts = text.strip_suffix("/tcp").unwrap_or(text).rsplitn(3, ':');
            let guest = parts.next()?.parse().ok().filter(|port| *port != 0)?;
            let host = parts.next().map_or(Some(guest), |port| port.parse().ok())?;
            let address = parts.next().map_or(Some(IpAddr::from(Ipv4Addr::LOCALHOST)), |address| {
                address.trim_matches(['[', ']']).parse().ok()
            })?;
            Some(Self { host: SocketAddr::new(address, host), guest })
        };
        parse().map_or_else(|| invalid("write a TCP port as [[ADDRESS:]HOST_PORT:]GUEST_PORT, such as 8080:80"), Ok)
    }
}

/// A host folder that the guest sees.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    pub host: PathBuf,
    pub guest: String,
    pub read_only: bool,
}

impl FromStr for Volume {
    type Err = Error;

    /// `HOST:GUEST[:ro]`.
    fn from_str(text: &str) -> Result<Self> {
        let (paths, read_only) =
            text.strip_suffix(":ro").map_or((text.strip_suffix(":rw").unwrap_or(text), false), |paths| (paths, true));
        let Some((host, guest)) =
            paths.rsplit_once(':').filter(|(_, guest)| guest.starts_with('/') && !guest.trim_matches('/').is_empty())
        else {
            return invalid("write a share as HOST:GUEST[:ro], where GUEST is an absolute path other than /");
        };
        match std::fs::canonicalize(host).ok().filter(|host| host.is_dir()) {
            Some(host) => Ok(Self { host, guest: guest.into(), read_only }),
            None => invalid(format!("{host} is no folder; create it, or bring a single file in with `berth cp`")),
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Spec {
    /// Tells this sandbox from any other that has had its name.
    pub id: String,
    pub name: Name,
    pub created_at: String,
    pub image: String,
    pub image_disk: Digest,
    pub host_seed: [u8; 32],
    /// Who owns shared files in the guest.
    pub owner: (u32, u32),
    /// With the image's configuration merged in.
    pub options: Options,
}

impl Spec {
    pub fn new(image: &Image, mut options: Options) -> Result<Self> {
        let config = image.record.config.clone();
        let inherited = config
            .env
            .into_iter()
            .flatten()
            .filter_map(|pair| pair.split_once('=').map(|(name, value)| (name.into(), value.into())));
        options.env = inherited.chain(options.env).collect();
        options.workdir = options.workdir.or(config.working_dir).filter(|path| !path.is_empty());
        options.user = options.user.or(config.user).filter(|user| !user.is_empty());
        options.stop_signal = options.stop_signal.or(config.stop_signal.and_then(|name| text::signal(&name).ok()));
        options.kernel = options.kernel.map(std::path::absolute).transpose()?;
        (options.memory, options.disk) = (options.memory >> 20 << 20, options.disk >> 20 << 20);
        options.check()?;
        let [passwd, groups] = &image.record.accounts;
        // The agent has the last word on an unknown user.
        let owner = accounts::find(options.user.as_deref().unwrap_or(""), passwd, groups)
            .map_or((0, 0), |user| (user.uid, user.gid));
        let id = hex::encode(text::random::<8>());
        let name = options.name.take().map_or_else(|| format!("berth-{}", &id[..8]).parse(), Ok)?;
        let (image, image_disk) = (image.record.name.clone(), image.record.disk.clone());
        Ok(Self { id, name, created_at: text::now(), image, image_disk, host_seed: text::random(), owner, options })
    }
}

impl Options {
    /// Whether a sandbox can be made of these.
    pub fn check(&self) -> Result {
        let host_memory = berth_vmm::host::proc_bytes("/proc/meminfo", "MemTotal:").unwrap_or(u64::MAX);
        let variables: usize = self.env.iter().map(|(name, value)| name.len() + value.len()).sum();
        if !(1..=berth_vmm::MAX_VCPUS).contains(&self.cpus) {
            invalid(format!("a sandbox has 1 to {} CPUs; change --cpus", berth_vmm::MAX_VCPUS))
        } else if self.memory < MIN_MEMORY + u64::from(self.cpus - 1) * (2 << 20) {
            invalid(format!(
                "{} MiB is too little memory for {} CPUs; give --memory at least {}M",
                self.memory >> 20,
                self.cpus,
                126 + 2 * u32::from(self.cpus)
            ))
        } else if self.memory > host_memory {
            invalid(format!("this host has only {} MiB of memory; give --memory less", host_memory >> 20))
        } else if !DISK_SIZES.contains(&self.disk) {
            invalid("a sandbox's disk has 16M to 4T; change --disk")
        } else if variables > 1 << 20 {
            invalid("the environment exceeds the limit of 1 MiB; pass large values in files")
        } else if let Some(path) = self.workdir.as_ref().filter(|path| !path.starts_with('/')) {
            invalid(format!("the working folder {path:?} is not absolute; begin it with /"))
        } else {
            Ok(())
        }
    }
}
