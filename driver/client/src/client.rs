//! One user's sandboxes: making, finding, starting, stopping and removing them.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use berth_image::{Image, Progress, Source, Store};
use berth_model::call::{Boot, KeeperSignal};
use berth_model::{
    Code, Error, Name, OnDisconnect, OnExpire, Options, Position, Refusal, Result, SandboxInfo, Spec, View,
};
use berth_store::files::{self, Wait};
use berth_store::{Home, SandboxFolder};
use tokio::sync::Semaphore;
use tracing::warn;

use crate::blocking::{self, acquire};
use crate::host::Host;
use crate::keeper::{self, Keeper};
use crate::launch::{Launched, Launcher, abandon_if, first_call};
use crate::process::Process;
use crate::sandbox::Sandbox;
use crate::settings::Settings;
use crate::spec::{changed_spec, new_spec, now};

/// Each takes a descriptor, and may take a second to count as unresponsive.
const ASKED_AT_ONCE: usize = 128;

/// The way in to everything under one `BERTH_HOME`.
#[derive(Debug, Clone)]
pub struct Client {
    settings: Arc<Settings>,
    host: Arc<dyn Host>,
    /// The lease of each sandbox that it makes.
    pub(crate) new_lease: Option<Duration>,
}

/// When to ask an image's source.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Pull {
    Always,
    #[default]
    Missing,
    Never,
}

/// What a front may ask of a new sandbox, beside its options.
#[derive(Debug, Clone, Default)]
pub struct Creation {
    /// Stands for the request. A sandbox of that name and origin is the result of an earlier try, and is returned.
    pub origin: Option<String>,

    /// The shares' paths have been checked, so a link that has come into one since must not be followed.
    pub refuses_links: bool,
}

/// What a sandbox that is about to be killed gets to flush its volumes.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(30);

/// A sandbox that is neither starting nor stopping.
pub(crate) enum Settled {
    Running(Sandbox),
    /// With the folder's lock, so that it stays so.
    Ended(SandboxFolder, File),
}

/// Takes the folder's lock. A helper may keep that for long, so a wait for one is told of.
async fn lock_or_tell(folder: &SandboxFolder) -> Result<File> {
    match folder.lock(Wait::No) {
        Err(error) if files::is_busy(&error) => {
            if folder.helper().path().exists() {
                warn!("waiting for another command to finish with the files of sandbox {}", folder.name());
            }
            acquire(folder, SandboxFolder::lock).await
        }
        lock => lock,
    }
}

/// Whether a sandbox that has ended would have removed itself by now, had it run on.
fn is_overdue(folder: &SandboxFolder, spec: &Spec) -> Result<bool> {
    let is_removed = spec.options.expiry.action == OnExpire::Remove;
    let is_late = is_removed && folder.written_status()?.expires_at.is_some_and(|deadline| deadline <= now());
    Ok(is_late || folder.lease_has_lapsed()?)
}

impl Client {
    pub fn new(settings: Settings, host: Arc<dyn Host>) -> Self {
        Self { settings: Arc::new(settings), host, new_lease: None }
    }

    /// Each sandbox that the result creates, forks or restores has this lease, counted from the end of its boot.
    pub fn leasing(&self, term: Option<Duration>) -> Self {
        Self { new_lease: term, ..self.clone() }
    }

    pub fn with_settings(&self, settings: Settings) -> Self {
        Self::new(settings, self.host.clone())
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn host(&self) -> &dyn Host {
        &*self.host
    }

    pub fn home(&self) -> Home {
        Home::new(self.settings.home.clone())
    }

    pub(crate) fn launcher(&self) -> Launcher<'_> {
        Launcher { settings: &self.settings, host: self.host() }
    }

    /// The options that the settings give a new sandbox.
    pub fn options(&self) -> Options {
        self.settings.options()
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
        self.images_with(self.image_options())
    }

    pub fn images_with(&self, options: berth_image::Options) -> Store {
        Store::new(self.home().images(), options).with_mirrors(self.settings.registry_mirrors.clone())
    }

    /// The image for a sandbox with these options. What can fail quickly is tried before a pull. It blocks.
    pub fn image_for(&self, options: &Options, source: &Source, pull: Pull, progress: &dyn Progress) -> Result<Image> {
        options.check_expiry(crate::host::resolve_engine(self.host(), options.engine)?.0)?;
        crate::kernel::find(self.settings(), self.host(), options.kernel.as_deref())?;
        let store = self.images();
        match (pull, source) {
            (Pull::Always, _) => Ok(store.pull(source, progress)?),
            (Pull::Never, Source::Named(_)) => store.find(source)?.ok_or_else(|| {
                let why = format!("there is no image {source} here, and --pull is never; run `berth pull {source}`");
                Error::new(Code::NoSuchImage, why)
            }),
            (Pull::Missing | Pull::Never, _) => Ok(store.get(source, progress)?),
        }
    }

    /// Boots a new sandbox, and returns once it is running and any main process has started.
    pub async fn create(&self, image: &Image, options: Options) -> Result<Sandbox> {
        self.create_with(image, options, &Creation::default()).await
    }

    pub async fn create_with(&self, image: &Image, options: Options, creation: &Creation) -> Result<Sandbox> {
        match self.boot_new(image, options, creation, View::Nothing, OnDisconnect::Keep).await {
            Err(Error::NameTaken(name)) => self.created_earlier(&name, creation).await?.ok_or(Error::NameTaken(name)),
            launched => launched?.ready().await,
        }
    }

    /// The sandbox that an earlier try at `creation` has made, once that has booted.
    pub async fn created_earlier(&self, name: &Name, creation: &Creation) -> Result<Option<Sandbox>> {
        let folder = self.home().sandbox(name);
        let Some(origin) = &creation.origin else { return Ok(None) };
        if !folder.has_origin(origin)? {
            return Ok(None);
        }
        match self.settled(name).await {
            Ok(Settled::Running(sandbox)) => Ok(Some(sandbox)),
            // That try was killed before it had launched a keeper.
            Ok(Settled::Ended(folder, lock)) if folder.status()?.generation == 0 => {
                self.start_locked(folder, lock).await.map(Some)
            }
            Ok(Settled::Ended(..)) => self.open(name).map(Some),
            Err(Error::NoSuchSandbox(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// As [`Client::create`], but attached to the main process from its first byte.
    pub async fn run(
        &self,
        image: &Image,
        options: Options,
        on_disconnect: OnDisconnect,
    ) -> Result<(Sandbox, Process)> {
        let Some(main) = &options.main else {
            return Err(Error::invalid("there is no command to run; give one after the image"));
        };
        let view = View::Follow { from: Position::START, input: main.stdin };
        self.boot_new(image, options, &Creation::default(), view, on_disconnect).await?.attached().await
    }

    async fn boot_new(
        &self,
        image: &Image,
        options: Options,
        creation: &Creation,
        view: View,
        on_disconnect: OnDisconnect,
    ) -> Result<Launched> {
        let shares = options.volumes.clone();
        let spec = new_spec(image, &self.images().configuration(&image.record)?, options)?;
        if creation.refuses_links && spec.options.volumes != shares {
            return Err(Error::new(Code::NotAllowed, "a shared folder has just been replaced by a link; try again"));
        }
        let boot = Boot { new: true, ..self.launcher().plan(&spec, 1)? };
        let folder = self.home().sandbox(&spec.name);
        let lock = acquire(&folder, SandboxFolder::claim).await?;
        let furnish = async {
            folder.link_image(&image.disk)?;
            if let Some(origin) = &creation.origin {
                folder.note_origin(origin)?;
            }
            if self.new_lease.is_some() {
                folder.set_lease(self.new_lease)?;
            }
            folder.write_spec(&spec)?;
            self.create_missing_volumes(&spec).await?;
            self.recover_volumes(&folder, &spec).await
        };
        if let Err(error) = furnish.await {
            return Err(abandon_if(true, &folder, error));
        }
        self.launcher().start(folder, lock, &spec, boot, first_call(&spec, view, on_disconnect)).await
    }

    /// A handle to the sandbox's present generation, whether or not that still runs.
    pub fn open(&self, name: &Name) -> Result<Sandbox> {
        Sandbox::open(self.home().sandbox(name))
    }

    /// Waits out a start or a stop.
    pub(crate) async fn settled(&self, name: &Name) -> Result<Settled> {
        let folder = self.home().sandbox(name);
        loop {
            // A keeper that is starting has the lock until it listens.
            let lock = lock_or_tell(&folder).await?;
            let sandbox = self.open(name)?;
            if Keeper::find(&folder)?.is_none() {
                return Ok(Settled::Ended(folder, lock));
            }
            drop(lock);
            match sandbox.ready().await {
                Ok(()) => return Ok(Settled::Running(sandbox)),
                Err(Error::NotRunning { .. } | Error::Disconnected { .. } | Error::Refused(_)) => {
                    sandbox.ended().await?
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Boots a sandbox again, on its disk and with its main process. One that is suspended goes on where it was, and
    /// one that runs already is left alone.
    pub async fn start(&self, name: &Name) -> Result<Sandbox> {
        let folder = self.home().sandbox(name);
        let lock = lock_or_tell(&folder).await?;
        self.start_locked(folder, lock).await
    }

    /// Stops a sandbox and boots it again. One that is removed at its end is kept.
    pub async fn restart(&self, name: &Name, grace: Duration) -> Result<Sandbox> {
        let folder = self.home().sandbox(name);
        let lock = lock_or_tell(&folder).await?;
        match self.open(name)?.stop(grace).await {
            // A guest that hangs is the usual reason for a restart.
            Err(error) if Keeper::find(&folder)?.is_none() => warn!("{error}"),
            stopped => stopped?,
        }
        folder.discard_suspension()?;
        self.start_locked(folder, lock).await
    }

    pub(crate) async fn start_locked(&self, folder: SandboxFolder, lock: File) -> Result<Sandbox> {
        folder.spec()?;
        if Keeper::find(&folder)?.is_some() {
            let sandbox = self.open(folder.name())?;
            match sandbox.ready().await {
                Ok(()) => return Ok(sandbox),
                // It is on its way down.
                Err(Error::NotRunning { .. } | Error::Disconnected { .. } | Error::Refused(_)) => {
                    sandbox.ended().await?
                }
                Err(error) => return Err(error),
            }
        }
        let mut spec = folder.spec()?;
        self.tidy(&folder).await?;
        self.mend_image(&folder, &spec).await?;
        if folder.is_suspended() {
            return self.wake_locked(folder, lock, &spec).await;
        }
        self.check_volumes_are_free(&folder, &spec)?;
        if spec.next_shape.is_some() {
            folder.change_spec(|spec| Ok(spec.at_next_boot()))?;
            spec = folder.spec()?;
        }
        self.recover_volumes(&folder, &spec).await?;
        if !folder.disk().exists() {
            warn!("{} is missing, so the sandbox starts on a blank disk", folder.disk().display());
        }
        let boot = self.launcher().plan(&spec, folder.status()?.generation + 1)?;
        let call = first_call(&spec, View::Nothing, OnDisconnect::Keep);
        self.launcher().start(folder, lock, &spec, boot, call).await?.ready().await
    }

    /// Fetches the image again if the sandbox's link to it has been damaged.
    pub(crate) async fn mend_image(&self, folder: &SandboxFolder, spec: &Spec) -> Result {
        if berth_image::disk_is_whole(&folder.image())? {
            return Ok(());
        }
        let damaged = format!("{} is damaged or missing", folder.image().display());
        warn!("{damaged}, so image {} is taken from the store or fetched again", spec.image);
        let store = self.images();
        let source = spec.image.parse()?;
        let image = blocking::run(move || Ok(store.get(&source, &berth_image::Silent)?)).await?;
        if image.record.disk.to_string() != spec.image_disk {
            let remedy = "load the image that it was made from under that name";
            return Err(Error::new(
                Code::Damaged,
                format!("{damaged}, and {} has changed since; {remedy}", spec.image),
            ));
        }
        folder.link_image(&image.disk)
    }

    /// Changes the options of a sandbox for its next boot, on top of its image's. Its disk's size stays. One that runs
    /// is left alone.
    pub async fn reconfigure(&self, name: &Name, change: impl FnOnce(Options) -> Options) -> Result {
        let folder = self.home().sandbox(name);
        let _lock = lock_or_tell(&folder).await?;
        if folder.is_suspended() {
            let why =
                format!("sandbox {name} is suspended, and its memory fits only the options that it has; stop it first");
            return Err(Error::new(Code::Suspended, why));
        }
        let spec = folder.spec()?;
        let image = match spec.image.parse() {
            Ok(source) => self.images().find(&source)?.filter(|image| image.record.disk.to_string() == spec.image_disk),
            // A library's caller may have given its image any name.
            Err(_) => None,
        };
        let changed = changed_spec(spec, image.as_ref(), change)?;
        if Keeper::find(&folder)?.is_some() {
            return Ok(());
        }
        folder.write_spec(&changed)
    }

    /// Ends the processes, politely for `grace`, and flushes the disk. Returns once the VM is gone.
    ///
    /// One that is suspended loses its memory.
    pub async fn stop(&self, name: &Name, grace: Duration) -> Result {
        self.open(name)?.stop(grace).await?;
        self.stop_suspended(name).await
    }

    /// Removes a sandbox and all its files. With `force`, a running one is killed first.
    pub async fn remove(&self, name: &Name, force: bool) -> Result {
        let folder = self.home().sandbox(name);
        if force && let Some(helper) = Keeper::find(&folder.helper())? {
            helper.signal(KeeperSignal::Remove)?;
        }
        let _lock = lock_or_tell(&folder).await?;
        // A damaged sandbox can be removed, but not one of a newer format.
        if let Err(newer @ Error::Format { .. }) = folder.spec() {
            return Err(newer);
        }
        if !force && Keeper::find(&folder)?.is_some() {
            return Err(Error::StillRunning(name.clone()));
        }
        self.end_now(&folder, KeeperSignal::Remove).await?;
        folder.erase()
    }

    /// Kills a sandbox whose disk is given up. Its volumes outlast it, and so are flushed first. The folder's lock must
    /// be held.
    pub(crate) async fn end_now(&self, folder: &SandboxFolder, signal: KeeperSignal) -> Result {
        if folder.spec().is_ok_and(|spec| spec.options.named_volumes.iter().any(|volume| !volume.read_only)) {
            let name = folder.name();
            match tokio::time::timeout(FLUSH_TIMEOUT, self.open(name)?.stop(Duration::ZERO)).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => warn!(%error, "the volumes of {name} have only what was synced"),
                Err(_) => warn!("{name} did not stop in time, so its volumes have only what was synced"),
            }
        }
        self.end_helper(folder).await?;
        keeper::end_now(folder, signal).await
    }

    /// Removes what killed commands and keepers have left in the folder of a sandbox that does not run. The folder's
    /// lock must be held.
    async fn tidy(&self, folder: &SandboxFolder) -> Result {
        self.end_helper(folder).await?;
        folder.tidy()
    }

    pub fn names(&self) -> Result<Vec<Name>> {
        self.home().sandbox_names()
    }

    /// The sandbox as it is now, whichever generation that is.
    pub async fn info(&self, name: &Name) -> Result<SandboxInfo> {
        loop {
            let sandbox = self.open(name)?;
            match sandbox.info().await {
                Err(Error::Refused(Refusal::Stale(_))) if !sandbox.is_same(&self.open(name)?) => {}
                info => return info,
            }
        }
    }

    /// Every sandbox as it is now, or why it cannot be read.
    pub async fn list(&self) -> Result<Vec<Result<SandboxInfo>>> {
        let places = Arc::new(Semaphore::new(ASKED_AT_ONCE));
        let mut asked = Vec::new();
        for name in self.names()? {
            let place = places.clone().acquire_owned().await.map_err(io::Error::other)?;
            let client = self.clone();
            asked.push(tokio::spawn(async move {
                let _place = place;
                client.info(&name).await
            }));
        }
        let mut infos = Vec::new();
        for answer in asked {
            match answer.await.map_err(io::Error::other)? {
                Err(Error::NoSuchSandbox(_)) => {}
                info => infos.push(info),
            }
        }
        Ok(infos)
    }

    /// Removes boot templates and whatever killed commands left behind; with `all`, unused images too.
    pub async fn prune(&self, all: bool) -> Result<Vec<String>> {
        for name in self.names()? {
            if let Err(error) = self.prune_sandbox(&name).await {
                warn!(%error, "cannot prune sandbox {name}");
            }
        }
        self.home().snapshots().sweep()?;
        self.home().volumes().sweep()?;
        self.home().receipts().sweep()?;
        self.home().templates().clear()?;
        if all {
            let specs = self.names()?.into_iter().flat_map(|name| self.home().sandbox(&name).spec());
            crate::kernel::prune(&self.settings, &specs.filter_map(|spec| spec.options.kernel).collect::<Vec<_>>())?;
        }
        Ok(self.images().prune(all)?)
    }
    /// Tidies a sandbox that has no keeper, or removes it if a keeper would have by now.
    pub async fn prune_sandbox(&self, name: &Name) -> Result {
        let folder = &self.home().sandbox(name);
        let _lock = match folder.lock(Wait::No) {
            Err(error) if files::is_busy(&error) || error.code() == Code::NoSuchSandbox => return Ok(()),
            lock => lock?,
        };
        if Keeper::find(folder)?.is_some() {
            return Ok(());
        }
        match folder.spec() {
            Ok(spec) if !spec.options.auto_remove && !is_overdue(folder, &spec)? => self.tidy(folder).await,
            Ok(_) | Err(Error::NoSuchSandbox(_)) => self.end_helper(folder).await.and_then(|()| folder.erase()),
            // One that cannot be read is for its user to remove.
            Err(_) => Ok(()),
        }
    }
}
