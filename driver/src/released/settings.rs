//! Settings: `BERTH_*` variables over `berth/config.toml` in the XDG config folder.

use std::net::SocketAddr;
use std::path::PathBuf;

use berth_model::LogLevel;

use super::engine::EngineChoice;
use super::network::{Network, Rule};
use crate::error::Result;

/// `docs/cli.md` describes each. [`BerthBuilder`](crate::BerthBuilder) has those that came later.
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

impl Settings {
    pub fn load() -> Result<Self> {
        Ok(berth_client::Settings::load()?.into())
    }

    /// The settings that these lack have their defaults.
    pub(crate) fn to_client(&self) -> berth_client::Settings {
        let released = self.clone();
        berth_client::Settings {
            home: released.home,
            cache: released.cache,
            config: released.config,
            program: released.program,
            engine: released.engine.into(),
            kernel: released.kernel,
            busybox: released.busybox,
            cpus: released.cpus,
            memory: released.memory,
            disk: released.disk,
            net: released.net.to_model(),
            resolvers: released.resolvers,
            insecure_registries: released.insecure_registries,
            max_image_size: released.max_image_size,
            supervisor: released.supervisor,
            supervisor_image: released.supervisor_image,
            gateway_allow: released.gateway_allow.into_iter().map(|rule| rule.0).collect(),
            keep_running: released.keep_running,
            metrics: released.metrics,
            log: LogLevel::default(),
            registry_mirrors: Vec::new(),
            e2b_templates: Default::default(),
            proxy: None,
        }
    }
}

impl From<berth_client::Settings> for Settings {
    fn from(inner: berth_client::Settings) -> Self {
        Self {
            home: inner.home,
            cache: inner.cache,
            config: inner.config,
            program: inner.program,
            engine: inner.engine.into(),
            kernel: inner.kernel,
            busybox: inner.busybox,
            cpus: inner.cpus,
            memory: inner.memory,
            disk: inner.disk,
            net: inner.net.into(),
            resolvers: inner.resolvers,
            insecure_registries: inner.insecure_registries,
            max_image_size: inner.max_image_size,
            supervisor: inner.supervisor,
            supervisor_image: inner.supervisor_image,
            gateway_allow: inner.gateway_allow.into_iter().map(Rule).collect(),
            keep_running: inner.keep_running,
            metrics: inner.metrics,
        }
    }
}
