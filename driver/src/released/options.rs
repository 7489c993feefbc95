//! What a sandbox is made of. [`SandboxBuilder`](crate::SandboxBuilder) has the options that came later.

use std::collections::BTreeMap;
use std::path::PathBuf;

use berth_model::Fixtures;
use serde::{Deserialize, Serialize};

use super::engine::EngineChoice;
use super::name::Name;
use super::network::{Network, Port};
use super::process::ProcessSpec;
use super::settings::Settings;
use crate::error::Result;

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

impl Options {
    /// Whether a sandbox can be made of these.
    pub fn check(&self) -> Result {
        Ok(berth_client::check_options(&self.clone().into())?)
    }

    /// Takes the options that these lack from `base`.
    pub(crate) fn over(self, base: berth_model::Options) -> berth_model::Options {
        berth_model::Options {
            name: self.name.map(|name| name.0),
            cpus: self.cpus,
            memory: self.memory,
            disk: self.disk,
            env: self.env,
            workdir: self.workdir,
            user: self.user,
            hostname: self.hostname,
            ports: self.ports.into_iter().map(Into::into).collect(),
            volumes: self.volumes.into_iter().map(Into::into).collect(),
            network: self.network.to_model(),
            labels: self.labels,
            engine: self.engine.into(),
            kernel: self.kernel,
            cold: self.cold,
            main: self.main.map(Into::into),
            stop_signal: self.stop_signal,
            auto_remove: self.auto_remove,
            tethered: self.tethered,
            fixtures: self.fixtures,
            uploads: self.uploads,
            ..base
        }
    }
}

impl From<Options> for berth_model::Options {
    fn from(options: Options) -> Self {
        options.over(Self::default())
    }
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

/// A host folder that the guest sees.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    pub host: PathBuf,
    pub guest: String,
    pub read_only: bool,
}

impl From<Volume> for berth_model::Volume {
    fn from(volume: Volume) -> Self {
        Self { host: volume.host, guest: volume.guest, read_only: volume.read_only }
    }
}

impl From<berth_model::Volume> for Volume {
    fn from(volume: berth_model::Volume) -> Self {
        Self { host: volume.host, guest: volume.guest, read_only: volume.read_only }
    }
}
