//! Settings: `BERTH_*` variables over `berth/config.toml` in the XDG config folder.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use berth_vmm::host::{self, NoKvm};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, invalid};
use crate::{Engine, Network, Rule, text};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EngineChoice {
    #[default]
    Auto,
    Kvm,
    Emulated,
}

impl FromStr for EngineChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "kvm" => Ok(Self::Kvm),
            "emulated" => Ok(Self::Emulated),
            _ => invalid(format!("{text:?} is no engine; choose auto, kvm or emulated")),
        }
    }
}

impl EngineChoice {
    /// The engine to use, and why not KVM if `Auto` had to fall back.
    pub fn resolve(self) -> Result<(Engine, Option<NoKvm>)> {
        match (self, (self != Self::Emulated).then(host::kvm)) {
            (_, None) => Ok((Engine::Emulated, None)),
            (_, Some(Ok(()))) => Ok((Engine::Kvm, None)),
            (Self::Auto, Some(Err(why))) => Ok((Engine::Emulated, Some(why))),
            (_, Some(Err(why))) => {
                invalid(format!("KVM is unusable: {why}; {}, or choose the emulated engine", why.remedy()))
            }
        }
    }
}

/// `docs/cli.md` describes each.
#[derive(Debug, Clone)]
pub struct Settings {
    pub home: PathBuf,
    pub cache: PathBuf,
    pub config: PathBuf,
    /// The `berth` program, which each keeper runs.
    pub program: PathBuf,
    pub engine: EngineChoice,
    pub kernel: Option<PathBuf>,
    pub busybox: Option<PathBuf>,
    pub cpus: u8,
    pub memory: u64,
    pub disk: u64,
    pub net: Network,
    /// Empty for the host's own.
    pub resolvers: Vec<SocketAddr>,
    pub insecure_registries: Vec<String>,
    pub max_image_size: u64,
    pub supervisor: Option<PathBuf>,
    pub supervisor_image: String,
    pub gateway_allow: Vec<Rule>,
    pub keep_running: bool,
    pub metrics: Option<SocketAddr>,
}

#[rustfmt::skip]
const KEYS: [&str; 17] = [
    "home", "program", "engine", "kernel", "busybox", "cpus", "memory", "disk", "net", "resolvers", "insecure_registries",
    "max_image_size", "supervisor", "supervisor_image", "gateway_allow", "keep_running", "metrics",
];

fn xdg(variable: &str, fallback: &str) -> Result<PathBuf> {
    let chosen = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let folder = chosen.or_else(|| Some(std::env::home_dir()?.join(fallback)));
    folder.map_or_else(
        || invalid(format!("there is no home folder; set HOME or {variable}")),
        |folder| Ok(folder.join("berth")),
    )
}

impl Settings {
    pub fn load() -> Result<Self> {
        let mut settings = Self {
            home: xdg("XDG_DATA_HOME", ".local/share")?,
            cache: xdg("XDG_CACHE_HOME", ".cache")?,
            config: xdg("XDG_CONFIG_HOME", ".config")?,
            program: "berth".into(),
            engine: EngineChoice::Auto,
            kernel: None,
            busybox: None,
            cpus: 1,
            memory: 512 << 20,
            disk: 4 << 30,
            net: Network::public(),
            resolvers: Vec::new(),
            insecure_registries: Vec::new(),
            max_image_size: 64 << 30,
            supervisor: None,
            supervisor_image: "ghcr.io/nvidia/openshell/supervisor:0.0.111".into(),
            gateway_allow: Vec::new(),
            keep_running: false,
            metrics: None,
        };
        let file = settings.config.join("config.toml");
        let in_file = |error: &dyn std::fmt::Display| Error::Invalid(format!("{}: {error}", file.display()));
        if file.try_exists().unwrap_or(false) {
            let text = text::read(&file)?;
            let table: BTreeMap<String, toml::Value> = toml::from_str(&text).map_err(|error| {
                let line = error
                    .span()
                    .map_or(1, |span| 1 + text.bytes().take(span.start).filter(|byte| *byte == b'\n').count());
                in_file(&format_args!("line {line}: {}", error.message().trim_end()))
            })?;
            for (key, value) in table {
                settings
                    .set(&key.to_ascii_lowercase().replace('-', "_"), &flatten(&value))
                    .map_err(|error| in_file(&format_args!("{key}: {error}")))?;
            }
        }
        for (key, variable) in KEYS.map(|key| (key, format!("BERTH_{}", key.to_ascii_uppercase()))) {
            let Some(value) = std::env::var_os(&variable).filter(|value| !value.is_empty()) else { continue };
            let value = value.to_str().ok_or_else(|| Error::Invalid("it is not UTF-8".into()));
            value
                .and_then(|value| settings.set(key, value))
                .or_else(|error| invalid(format!("{variable}: {error}")))?;
        }
        Ok(settings)
    }

    fn set(&mut self, key: &str, value: &str) -> Result {
        let path = || {
            let in_home = value.strip_prefix("~/").zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
            in_home.map_or_else(|| std::path::absolute(value), Ok)
        };
        let value = value.trim();
        let list = || value.split(',').map(str::trim).filter(|item| !item.is_empty());
        let expected = |what: &str| Error::Invalid(format!("{value:?} is not {what}"));
        match key {
            "home" => self.home = path()?,
            "program" => self.program = path()?,
            "engine" => self.engine = value.parse()?,
            "kernel" => self.kernel = Some(path()?),
            "busybox" => self.busybox = Some(path()?),
            "cpus" => self.cpus = value.parse().map_err(|_| expected("a number from 1 to 32"))?,
            "memory" => self.memory = text::size(value)?,
            "disk" => self.disk = text::size(value)?,
            "net" => self.net = value.parse()?,
            "resolvers" => {
                let resolver = |text: &str| {
                    text.parse().or_else(|_| text.parse().map(|address: IpAddr| SocketAddr::new(address, 53)))
                };
                self.resolvers =
                    list().map(resolver).collect::<Result<_, _>>().map_err(|_| expected("a list of IP addresses"))?;
            }
            "insecure_registries" => self.insecure_registries = list().map(Into::into).collect(),
            "max_image_size" => self.max_image_size = text::size(value)?,
            "supervisor" => self.supervisor = Some(path()?),
            "supervisor_image" => self.supervisor_image = value.into(),
            "gateway_allow" => self.gateway_allow = list().map(str::parse).collect::<Result<_>>()?,
            "keep_running" => {
                let word = ["false", "0", "true", "1"].iter().position(|word| word.eq_ignore_ascii_case(value));
                self.keep_running = word.ok_or_else(|| expected("true or false"))? >= 2;
            }
            "metrics" => self.metrics = Some(value.parse().map_err(|_| expected("an address such as 127.0.0.1:9464"))?),
            _ => return invalid(format!("there is no such setting; the settings are {}", KEYS.join(", "))),
        }
        Ok(())
    }

    /// Where a package keeps the kernel and busybox.
    pub(crate) fn packaged(&self, name: &str) -> Option<PathBuf> {
        let on_path = || {
            std::env::split_paths(&std::env::var_os("PATH")?)
                .find_map(|folder| folder.join(&self.program).canonicalize().ok())
        };
        let program = if self.program.is_absolute() { self.program.clone() } else { on_path()? };
        Some(program.ancestors().nth(2)?.join("lib/berth").join(name)).filter(|path| path.exists())
    }
}

/// A value as its variable would spell it.
fn flatten(value: &toml::Value) -> String {
    match value {
        toml::Value::String(text) => text.clone(),
        toml::Value::Array(items) => items.iter().map(flatten).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}
