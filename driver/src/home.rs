//! One user's sandboxes: making, finding, starting, stopping and removing them.

use std::sync::Arc;
use std::time::Duration;

use berth_client::Client;
use berth_image::{Image, Mirror, Store};
use berth_model::{LogLevel, OnDisconnect};

use crate::builder::SandboxBuilder;
use crate::error::Result;
use crate::host::ThisHost;
use crate::info::{SandboxInfo, SnapshotInfo};
use crate::process::Process;
use crate::released::name::Name;
use crate::released::options::Options;
use crate::released::settings::Settings;
use crate::sandbox::Sandbox;
use crate::update::Update;

/// The way in to everything under one `BERTH_HOME`.
#[derive(Debug, Clone)]
pub struct Berth {
    pub(crate) client: Client,
    settings: Arc<Settings>,
}

/// Made by [`Berth::builder`]. It has the settings that [`Settings`] does not, and may gain methods.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[must_use]
pub struct BerthBuilder(berth_client::Settings);

impl BerthBuilder {
    /// How much the keepers that it starts write to their logs.
    pub fn log_level(mut self, level: LogLevel) -> Self {
        self.0.log = level;
        self
    }

    /// What new sandboxes dial through, written as for [`SandboxBuilder::proxy`].
    pub fn proxy(mut self, url: &str) -> Result<Self> {
        self.0.proxy = berth_client::user_input::proxy(url)?;
        Ok(self)
    }

    /// Registries to pull from in place of others.
    pub fn registry_mirrors(mut self, mirrors: Vec<Mirror>) -> Self {
        self.0.registry_mirrors = mirrors;
        self
    }

    pub fn build(self) -> Berth {
        Berth { settings: Arc::new(self.0.clone().into()), client: Client::new(self.0, Arc::new(ThisHost)) }
    }
}

impl Berth {
    pub fn new(settings: Settings) -> Self {
        Self::builder(settings).build()
    }

    pub fn builder(settings: Settings) -> BerthBuilder {
        BerthBuilder(settings.to_client())
    }

    /// With every setting of the environment and the config file, those that [`Settings`] lacks too.
    pub fn from_env() -> Result<Self> {
        Ok(BerthBuilder(berth_client::Settings::load()?).build())
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The options that the settings give a new sandbox.
    pub fn options(&self) -> Options {
        Options::from(self.settings())
    }

    pub fn image_options(&self) -> berth_image::Options {
        self.client.image_options()
    }

    /// The image store. Its methods block.
    pub fn images(&self) -> Store {
        self.client.images()
    }

    /// Begins a sandbox that is to have more than `options`.
    pub fn sandbox(&self, options: Options) -> SandboxBuilder {
        SandboxBuilder::new(self.client.clone(), options)
    }

    /// Boots a new sandbox, and returns once it is running and any main process has started.
    pub async fn create(&self, image: &Image, options: Options) -> Result<Sandbox> {
        self.sandbox(options).create(image).await
    }

    /// As [`Berth::create`], but attached to the main process from its first byte.
    pub async fn run(
        &self,
        image: &Image,
        options: Options,
        on_disconnect: OnDisconnect,
    ) -> Result<(Sandbox, Process)> {
        self.sandbox(options).run(image, on_disconnect).await
    }

    /// A handle to the sandbox's present generation, whether or not that still runs.
    pub fn open(&self, name: &Name) -> Result<Sandbox> {
        Ok(Sandbox::new(self.client.open(&name.0)?))
    }

    /// A handle to a sandbox that runs. One that expires by suspension is woken for that.
    pub async fn wake(&self, name: &Name) -> Result<Sandbox> {
        Ok(Sandbox::new(self.client.awake(&name.0, async |sandbox| sandbox.ready().await).await?.0))
    }

    /// Begins changes to a sandbox, whether or not that runs.
    pub fn update(&self, name: &Name) -> Update {
        Update::new(self.client.clone(), name)
    }

    /// The guest learns of it at its next start. Handles from before no longer find the sandbox.
    pub async fn rename(&self, name: &Name, new_name: &Name) -> Result {
        Ok(self.client.rename(&name.0, &new_name.0).await?)
    }

    /// Stops a sandbox and boots it again. One that is removed at its end is kept.
    pub async fn restart(&self, name: &Name, grace: Duration) -> Result<Sandbox> {
        Ok(Sandbox::new(self.client.restart(&name.0, grace).await?))
    }

    /// Boots a sandbox again, on its disk and with its main process. One that is suspended goes on where it was, and
    /// one that runs already is left alone.
    pub async fn start(&self, name: &Name) -> Result<Sandbox> {
        Ok(Sandbox::new(self.client.start(&name.0).await?))
    }

    /// Changes the options of a sandbox for its next boot, on top of its image's. Its disk's size stays. One that runs
    /// is left alone.
    pub async fn reconfigure(&self, name: &Name, options: Options) -> Result {
        Ok(self.client.reconfigure(&name.0, |present| options.over(present)).await?)
    }

    /// Ends the processes, politely for `grace`, and flushes the disk. Returns once the VM is gone.
    pub async fn stop(&self, name: &Name, grace: Duration) -> Result {
        Ok(self.client.stop(&name.0, grace).await?)
    }

    /// Removes a sandbox and all its files. With `force`, a running one is killed first.
    pub async fn remove(&self, name: &Name, force: bool) -> Result {
        Ok(self.client.remove(&name.0, force).await?)
    }

    /// Empty if the home cannot be read. [`Berth::list`] tells why.
    pub fn names(&self) -> Vec<Name> {
        match self.client.names() {
            Ok(names) => names.into_iter().map(Name).collect(),
            Err(error) => {
                tracing::warn!(%error, "cannot list the sandboxes");
                Vec::new()
            }
        }
    }

    /// Every sandbox as it is now, or why it cannot be read.
    pub async fn list(&self) -> Vec<Result<SandboxInfo>> {
        match self.client.list().await {
            Ok(infos) => infos.into_iter().map(|info| Ok(info?.into())).collect(),
            Err(error) => vec![Err(error.into())],
        }
    }

    /// Removes boot templates and whatever killed commands left behind; with `all`, unused images too.
    pub async fn prune(&self, all: bool) -> Result<Vec<String>> {
        Ok(self.client.prune(all).await?)
    }

    /// Saves a running sandbox with its processes. The sandbox goes on.
    pub async fn snapshot(&self, sandbox: &Sandbox, name: &Name) -> Result {
        Ok(self.client.snapshot(&sandbox.inner, &name.0).await?)
    }

    /// Resumes a snapshot as a new sandbox, or in place of the one that it was taken of.
    pub async fn restore(&self, snapshot: &Name, name: &Name) -> Result<Sandbox> {
        Ok(Sandbox::new(self.client.restore(&snapshot.0, &name.0).await?))
    }

    /// Makes copies of a running sandbox, which share its memory until they write to it.
    pub async fn fork(&self, sandbox: &Sandbox, names: &[Name]) -> Result<Vec<Sandbox>> {
        let names: Vec<_> = names.iter().map(|name| name.0.clone()).collect();
        Ok(self.client.fork(&sandbox.inner, &names).await?.into_iter().map(Sandbox::new).collect())
    }

    /// Saves a sandbox's disk, on either engine and whether or not it runs. A restore boots from it.
    pub async fn snapshot_disk(&self, sandbox: &Name, name: &Name) -> Result {
        Ok(self.client.snapshot_disk(&sandbox.0, &name.0).await?)
    }

    /// Boots new sandboxes on copies of a sandbox's disk.
    pub async fn fork_disk(&self, sandbox: &Name, names: &[Name]) -> Result<Vec<Sandbox>> {
        let names: Vec<_> = names.iter().map(|name| name.0.clone()).collect();
        Ok(self.client.fork_disk(&sandbox.0, &names).await?.into_iter().map(Sandbox::new).collect())
    }

    pub fn snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        Ok(self.client.snapshots()?.into_iter().map(Into::into).collect())
    }

    /// Sandboxes that were restored from it are not affected.
    pub fn remove_snapshot(&self, name: &Name) -> Result {
        Ok(self.client.remove_snapshot(&name.0)?)
    }
}
