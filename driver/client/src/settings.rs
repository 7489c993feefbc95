//! Settings: `BERTH_*` variables over `berth/config.toml` in the XDG config folder.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use berth_image::Mirror;
use berth_model::{Code, EngineChoice, Error, LogLevel, Network, Options, Proxy, Result, Rule, text};

use crate::user_input;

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
    pub log: LogLevel,
    pub registry_mirrors: Vec<Mirror>,
    pub proxy: Option<Proxy>,
    /// The image or snapshot for which each of these ids stands in E2B's API.
    pub e2b_templates: BTreeMap<String, String>,
}

#[rustfmt::skip]
const KEYS: [&str; 21] = [
    "home", "program", "engine", "kernel", "busybox", "cpus", "memory", "disk", "net", "resolvers", "insecure_registries",
    "max_image_size", "supervisor", "supervisor_image", "gateway_allow", "keep_running", "metrics", "log",
    "registry_mirrors", "proxy", "e2b_templates",
];

fn bad_setting(place: impl Display, why: impl Display) -> Error {
    Error::new(Code::InvalidSetting, format!("{place}: {why}"))
}

fn xdg(variable: &str, in_home: &str) -> Result<PathBuf> {
    let folder = match (std::env::var_os(variable).map(PathBuf::from), std::env::home_dir()) {
        (Some(chosen), _) if chosen.is_absolute() => chosen,
        (_, Some(home)) => home.join(in_home),
        (_, None) => {
            return Err(Error::new(Code::InvalidSetting, format!("there is no home folder; set HOME or {variable}")));
        }
    };
    Ok(folder.join("berth"))
}

/// The defaults of one installation, such as that on a Kubernetes node.
fn installed_config() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.ancestors().nth(2)?.join("lib/berth/config.toml"))
}

impl Settings {
    pub fn load() -> Result<Self> {
        let mut settings = Self::defaults()?;
        let files = installed_config().into_iter().chain([settings.config.join("config.toml")]);
        // A folder that this user may not enter holds no settings for it.
        for file in files.filter(|file| file.exists()) {
            settings.read_file(&file)?;
        }
        settings.read_variables()?;
        Ok(settings)
    }

    fn defaults() -> Result<Self> {
        let options = Options::default();
        Ok(Self {
            home: xdg("XDG_DATA_HOME", ".local/share")?,
            cache: xdg("XDG_CACHE_HOME", ".cache")?,
            config: xdg("XDG_CONFIG_HOME", ".config")?,
            program: "berth".into(),
            engine: options.engine,
            kernel: None,
            busybox: None,
            cpus: options.cpus,
            memory: options.memory,
            disk: options.disk,
            net: options.network,
            resolvers: Vec::new(),
            insecure_registries: Vec::new(),
            max_image_size: 64 << 30,
            supervisor: None,
            supervisor_image: "ghcr.io/nvidia/openshell/supervisor:0.0.111".into(),
            gateway_allow: Vec::new(),
            keep_running: false,
            metrics: None,
            log: LogLevel::default(),
            registry_mirrors: Vec::new(),
            proxy: None,
            e2b_templates: BTreeMap::new(),
        })
    }

    fn read_file(&mut self, file: &Path) -> Result {
        let text = user_input::read(file)?;
        let table: BTreeMap<String, toml::Value> = toml::from_str(&text).map_err(|error| {
            let start = error.span().map_or(0, |span| span.start);
            let line = 1 + text.bytes().take(start).filter(|byte| *byte == b'\n').count();
            bad_setting(file.display(), format!("line {line}: {}", error.message().trim_end()))
        })?;
        for (key, value) in table {
            self.set(&key.to_ascii_lowercase().replace('-', "_"), &flatten(&value))
                .map_err(|error| bad_setting(file.display(), format!("{key}: {error}")))?;
        }
        Ok(())
    }

    fn read_variables(&mut self) -> Result {
        for key in KEYS {
            let variable = format!("BERTH_{}", key.to_ascii_uppercase());
            let Some(value) = std::env::var_os(&variable).filter(|value| !value.is_empty()) else { continue };
            let value = value.to_str().ok_or_else(|| bad_setting(&variable, "it is not UTF-8"))?;
            self.set(key, value).map_err(|error| bad_setting(&variable, error))?;
        }
        Ok(())
    }

    fn set(&mut self, key: &str, written: &str) -> Result {
        let value = written.trim();
        let expected = |what: &str| Error::invalid(format!("{value:?} is not {what}"));
        match key {
            "home" => self.home = path(written)?,
            "program" => self.program = path(written)?,
            "engine" => self.engine = value.parse().map_err(Error::invalid)?,
            "kernel" => self.kernel = Some(path(written)?),
            "busybox" => self.busybox = Some(path(written)?),
            "cpus" => self.cpus = value.parse().map_err(|_| expected("a number from 1 to 32"))?,
            "memory" => self.memory = text::size(value)?,
            "disk" => self.disk = text::size(value)?,
            "net" => self.net = value.parse()?,
            "proxy" => self.proxy = user_input::proxy(value)?,
            "resolvers" => {
                self.resolvers = list(value)
                    .map(resolver)
                    .collect::<Option<_>>()
                    .ok_or_else(|| expected("a list of IP addresses"))?;
            }
            "insecure_registries" => self.insecure_registries = list(value).map(Into::into).collect(),
            "registry_mirrors" => self.registry_mirrors = list(value).map(str::parse).collect::<Result<_, _>>()?,
            "e2b_templates" => {
                let aliases = list(value).map(alias).collect::<Option<_>>();
                self.e2b_templates = aliases.ok_or_else(|| expected("a list such as base=python:3.12"))?;
            }
            "max_image_size" => self.max_image_size = text::size(value)?,
            "supervisor" => self.supervisor = Some(path(written)?),
            "supervisor_image" => self.supervisor_image = value.into(),
            "gateway_allow" => self.gateway_allow = list(value).map(str::parse).collect::<Result<_>>()?,
            "keep_running" => self.keep_running = boolean(value).ok_or_else(|| expected("true or false"))?,
            "metrics" => self.metrics = Some(value.parse().map_err(|_| expected("an address such as 127.0.0.1:9464"))?),
            "log" => self.log = value.parse().map_err(Error::invalid)?,
            _ => return Err(Error::invalid(format!("there is no such setting; the settings are {}", KEYS.join(", ")))),
        }
        Ok(())
    }

    /// The options that these give a new sandbox.
    pub fn options(&self) -> Options {
        Options {
            cpus: self.cpus,
            memory: self.memory,
            disk: self.disk,
            network: self.net.clone(),
            engine: self.engine,
            proxy: self.proxy.clone(),
            ..Options::default()
        }
    }

    /// Where a package keeps the kernel and busybox.
    pub(crate) fn packaged(&self, name: &str) -> Option<PathBuf> {
        let program = if self.program.is_absolute() {
            self.program.clone()
        } else {
            let search_path = std::env::var_os("PATH")?;
            std::env::split_paths(&search_path).find_map(|folder| folder.join(&self.program).canonicalize().ok())?
        };
        Some(program.ancestors().nth(2)?.join("lib/berth").join(name)).filter(|path| path.exists())
    }
}

fn path(text: &str) -> Result<PathBuf> {
    match (text.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => Ok(home.join(rest)),
        _ => Ok(std::path::absolute(text)?),
    }
}

fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

fn alias(text: &str) -> Option<(String, String)> {
    let (name, target) = text.split_once('=')?;
    let (name, target) = (name.trim(), target.trim());
    (!name.is_empty() && !target.is_empty()).then(|| (name.into(), target.into()))
}

fn resolver(text: &str) -> Option<SocketAddr> {
    match text.parse::<IpAddr>() {
        Ok(address) => Some(SocketAddr::new(address, 53)),
        Err(_) => text.parse().ok(),
    }
}

fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "1" => Some(true),
        "false" | "0" => Some(false),
        _ => None,
    }
}

/// A value as its variable would spell it.
fn flatten(value: &toml::Value) -> String {
    match value {
        toml::Value::String(text) => text.clone(),
        toml::Value::Array(items) => items.iter().map(flatten).collect::<Vec<_>>().join(","),
        toml::Value::Table(pairs) => {
            pairs.iter().map(|(name, value)| format!("{name}={}", flatten(value))).collect::<Vec<_>>().join(",")
        }
        other => other.to_string(),
    }
}
