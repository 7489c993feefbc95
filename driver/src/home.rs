//! One user's sandboxes: making, finding, starting, stopping and removing them.

use std::fs;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use berth_image::{Image, Store};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, at, invalid};
use crate::sandbox::call::Call;
use crate::sandbox::folder::Folder;
use crate::sandbox::launch::{self, Launched};
use crate::sandbox::spec::Spec;
use crate::{OnDisconnect, Options, Position, Process, Sandbox, SandboxInfo, Settings, View, ssh, stored};

/// The name of a sandbox or a snapshot. It is safe in a path, a host name and a shell.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
        if plain && text.len() <= 63 && text.starts_with(|c: char| c.is_ascii_alphanumeric()) {
            return Ok(Self(text));
        }
        invalid("a name is up to 63 letters, digits, '_', '.' or '-', and begins with a letter or digit")
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.to_owned().try_into()
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// The way in to everything under one `BERTH_HOME`.
#[derive(Debug, Clone)]
pub struct Berth {
    settings: Arc<Settings>,
}

impl Berth {
    pub fn new(settings: Settings) -> Self {
        Self { settings: Arc::new(settings) }
    }

    pub fn from_env() -> Result<Self> {
        Settings::load().map(Self::new)
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The options that the settings give a new sandbox.
    pub fn options(&self) -> Options {
        Options::from(&*self.settings)
    }

    pub fn image_options(&self) -> berth_image::Options {
        let settings = &self.settings;
        let others = ["containers/certs.d", "docker/certs.d"].map(|folder| settings.config.with_file_name(folder));
        berth_image::Options {
            max_bytes: settings.max_image_size,
            insecure_registries: settings.insecure_registries.clone(),
            certificate_folders: [settings.config.join("certs.d")].into_iter().chain(others).collect(),
            login: None,
            busybox: settings.busybox.clone().into_iter().chain(settings.packaged("busybox")).collect(),
        }
    }

    /// The image store. Its methods block.
    pub fn images(&self) -> Store {
        Store::new(self.path("images"), self.image_options())
    }

    pub(crate) fn path(&self, part: &str) -> PathBuf {
        self.settings.home.join(part)
    }

    pub(crate) fn folder(&self, name: &Name) -> Folder {
        Folder::new(&self.settings.home, name.clone())
    }

    /// Boots a new sandbox, and returns once it is running and any main process has started.
    pub async fn create(&self, image: &Image, options: Options) -> Result<Sandbox> {
        self.boot_new(image, options, View::Nothing, OnDisconnect::Keep).await?.ready().await
    }

    /// As [`Berth::create`], but attached to the main process from its first byte.
    pub async fn run(
        &self,
        image: &Image,
        options: Options,
        on_disconnect: OnDisconnect,
    ) -> Result<(Sandbox, Process)> {
        let Some(main) = &options.main else { return invalid("there is no command to run; give one after the image") };
        let view = View::Follow { from: Position::START, input: main.stdin };
        self.boot_new(image, options, view, on_disconnect).await?.attached().await
    }

    async fn boot_new(
        &self,
        image: &Image,
        options: Options,
        view: View,
        on_disconnect: OnDisconnect,
    ) -> Result<Launched> {
        let spec = Spec::new(image, options)?;
        let boot = launch::plan(&self.settings, &spec, 1)?;
        let folder = self.folder(&spec.name);
        let lock = folder.claim().await?;
        let fill = || {
            fs::hard_link(&image.disk, folder.image()).map_err(at(&image.disk))?;
            ssh::trust(&self.settings.home, &spec.name, &spec.host_seed)?;
            folder.write_spec(&spec)
        };
        fill().inspect_err(|_| _ = folder.erase())?;
        let call = if spec.options.main.is_some() { Call::Main { view, on_disconnect } } else { Call::Ready };
        launch::start(&self.settings, folder, lock, &spec, launch::Boot { new: true, ..boot }, call).await
    }

    /// A handle to the sandbox's present generation, whether or not that still runs.
    pub fn open(&self, name: &Name) -> Result<Sandbox> {
        Sandbox::open(self.folder(name))
    }

    /// Boots a sandbox again, on its disk and with its main process. One that runs already is left alone.
    pub async fn start(&self, name: &Name) -> Result<Sandbox> {
        let folder = self.folder(name);
        let lock = folder.lock().await?;
        let spec = folder.spec()?;
        if folder.keeper()?.is_some() {
            let sandbox = self.open(name)?;
            match sandbox.ready().await {
                Ok(()) => return Ok(sandbox),
                // It is on its way down.
                Err(_) => sandbox.ended().await?,
            }
        }
        let boot = launch::plan(&self.settings, &spec, folder.status()?.generation + 1)?;
        let call = if spec.options.main.is_some() {
            Call::Main { view: View::Nothing, on_disconnect: OnDisconnect::Keep }
        } else {
            Call::Ready
        };
        launch::start(&self.settings, folder, lock, &spec, boot, call).await?.ready().await
    }

    /// Changes the options of a sandbox for its next boot. Its disk's size stays. One that runs is left alone.
    pub async fn reconfigure(&self, name: &Name, options: Options) -> Result {
        let folder = self.folder(name);
        let (_lock, spec) = (folder.lock().await?, folder.spec()?);
        options.check()?;
        let options = Options { disk: spec.options.disk, ..options };
        if folder.keeper()?.is_some() { Ok(()) } else { folder.write_spec(&Spec { options, ..spec }) }
    }

    /// Ends the processes, politely for `grace`, and flushes the disk. Returns once the VM is gone.
    pub async fn stop(&self, name: &Name, grace: Duration) -> Result {
        self.open(name)?.stop(grace).await
    }

    /// Removes a sandbox and all its files. With `force`, a running one is killed first.
    pub async fn remove(&self, name: &Name, force: bool) -> Result {
        let folder = self.folder(name);
        let _lock = folder.lock().await?;
        if let Err(newer @ Error::Format { .. }) = folder.spec() {
            return Err(newer);
        }
        if folder.keeper()?.is_some() && !force {
            return Err(Error::StillRunning(name.clone()));
        }
        folder.kill(nix::sys::signal::Signal::SIGUSR1).await?;
        folder.erase()
    }

    pub fn names(&self) -> Vec<Name> {
        let mut names: Vec<Name> =
            stored::entries(&self.path("sandboxes")).filter_map(|(name, _)| name.parse().ok()).collect();
        names.sort();
        names
    }

    /// Every sandbox as it is now, or why it cannot be read.
    pub async fn list(&self) -> Vec<Result<SandboxInfo>> {
        let ask = |name| self.open(&name).map(|sandbox| tokio::spawn(async move { sandbox.info().await }));
        let mut infos = Vec::new();
        for asked in self.names().into_iter().map(ask).collect::<Vec<_>>() {
            match async { asked?.await.map_err(std::io::Error::other)? }.await {
                Err(Error::NoSuchSandbox(_)) => {}
                info => infos.push(info),
            }
        }
        infos
    }

    /// Removes boot templates and whatever killed commands left behind; with `all`, unused images too.
    pub async fn prune(&self, all: bool) -> Result<Vec<String>> {
        for folder in self.names().iter().map(|name| self.folder(name)) {
            let Ok(_lock) = folder.lock().await else { continue };
            let abandoned = folder
                .spec()
                .map_or_else(|error| matches!(error, Error::NoSuchSandbox(_)), |spec| spec.options.auto_remove);
            if abandoned && folder.keeper()?.is_none() {
                folder.erase()?;
            }
        }
        stored::sweep(&self.path("snapshots"));
        stored::sweep(&self.path("templates"));
        stored::entries(&self.path("templates"))
            .filter(|(name, _)| !name.starts_with('.'))
            .for_each(|(_, path)| _ = fs::remove_dir_all(path));
        Ok(self.images().prune(all)?)
    }
}
