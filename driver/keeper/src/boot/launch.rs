//! Chooses what a guest starts from, and forks its machine.

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use berth_model::call::{Boot, BootKind};
use berth_model::{Code, DiskKind, Engine, Error, Result, Spec, Volume, at};
use berth_store::{Home, ImageDisk, SandboxFolder, SavedMachine, files};
use berth_vmm::virtio::block::Extent;
use berth_vmm::{Config, Share, Snapshot};
use tracing::{info, warn};

use super::template::Template;
use super::{disk, volumes};
use crate::machine::vmm::{Launched, open_snapshot};

static INITRAMFS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/initramfs"));

const TEMPLATE_TIMEOUT: Duration = Duration::from_secs(30);

/// What a guest has started from.
#[derive(Debug)]
pub enum Origin {
    /// With the template that is to be made of it, if any.
    Cold(Option<Template>),
    /// With the template, if it has no working set yet.
    Template(Option<Template>),
    Snapshot,
}

pub struct Launcher<'a> {
    pub folder: &'a SandboxFolder,
    /// The same, by its whole path.
    pub place: &'a SandboxFolder,
    pub home: &'a Home,
    pub spec: &'a Spec,
    pub boot: &'a Boot,
    pub log: BorrowedFd<'static>,
}

impl Launcher<'_> {
    /// # Safety
    ///
    /// It forks, so the process must have one thread.
    pub unsafe fn launch(&self) -> Result<(Launched, Origin)> {
        // SAFETY: our caller promises one thread.
        let start = |snapshot| unsafe { Launched::new(self.config(snapshot)?, self.folder) };
        if self.boot.kind == BootKind::Wake {
            info!("waking from a suspension");
            let config = self.config(Some(open_snapshot(&self.folder.suspension())?))?;
            self.folder.spend_suspension()?;
            // SAFETY: as above.
            return Ok((unsafe { Launched::new(config, self.folder) }?, Origin::Snapshot));
        }
        if let Some(path) = self.boot.snapshot.as_ref().filter(|_| self.boot.kind != BootKind::DiskOnly) {
            info!(?path, "resuming a snapshot");
            return Ok((start(Some(open_snapshot(&SavedMachine::at(path))?))?, Origin::Snapshot));
        }
        let disk = self.folder.disk();
        if disk.try_exists().map_err(at(&disk))? {
            info!("booting from the sandbox's disk");
            return Ok((start(None)?, Origin::Cold(None)));
        }
        let template = Template::of(&self.home.templates(), self.spec, self.boot)?;
        if let Some(template) = &template
            && let Some(resumed) = self.resume(template, start)?
        {
            info!("resumed a template");
            return Ok(resumed);
        }
        info!("booting from a blank disk");
        disk::make_blank(&self.home.templates(), self.spec.options.disk, &disk)?;
        let config = Config { is_for_template: template.is_some(), ..self.config(None)? };
        // SAFETY: as above.
        Ok((unsafe { Launched::new(config, self.folder) }?, Origin::Cold(template)))
    }

    /// `None` if the template is missing or does not work, and then nothing is left of it or of the attempt.
    ///
    /// It waits for the agent, because a second machine could not be forked once there is a runtime.
    fn resume(
        &self,
        template: &Template,
        start: impl Fn(Option<Snapshot>) -> Result<Launched>,
    ) -> Result<Option<(Launched, Origin)>> {
        let attempt = || -> Result<Option<(Launched, Origin)>> {
            let Some(snapshot) = template.take(&self.folder.disk())? else { return Ok(None) };
            let origin = Origin::Template(snapshot.working_set.is_empty().then(|| template.clone()));
            let machine = start(Some(snapshot))?;
            machine.wait_for_agent(TEMPLATE_TIMEOUT)?;
            Ok(Some((machine, origin)))
        };
        match attempt() {
            Ok(Some(resumed)) => return Ok(Some(resumed)),
            Ok(None) => {}
            // That is no fault of the template's, and a boot from a blank disk would meet it too.
            Err(error) if matches!(error.code(), Code::NoSpace | Code::VolumeInUse | Code::NoSuchVolume) => {
                return files::remove(&self.folder.disk()).and(Err(error));
            }
            Err(error) => warn!(%error, "the template does not resume, and will be made anew"),
        }
        if let Err(error) = template.discard() {
            warn!(%error, "cannot remove a template");
        }
        files::remove(&self.folder.disk())?;
        Ok(None)
    }

    fn config(&self, snapshot: Option<Snapshot>) -> Result<Config> {
        let options = &self.spec.options;
        let path = self.place.disk();
        let disk = files::private().create(false).open(&path).map_err(at(&path))?;
        disk.lock().map_err(at(&path))?;
        if self.spec.disk_kind == DiskKind::Grown && disk.metadata()?.len() < options.disk {
            disk.set_len(options.disk).map_err(at(&path))?;
        }
        let image = ImageDisk::open(&self.place.image()).and_then(ImageDisk::into_extents);
        let image = image.map_err(at(self.place.image()))?;
        let attach = |mount| volumes::attach(self.home, self.place, mount);
        Ok(Config {
            engine: match self.boot.engine {
                Engine::Kvm => berth_vmm::Engine::Kvm,
                Engine::Emulated => berth_vmm::Engine::Emulated,
            },
            vcpus: options.cpus,
            memory_bytes: options.memory,
            kernel: File::open(&self.boot.kernel).map_err(at(&self.boot.kernel))?,
            initramfs: INITRAMFS,
            image: image.into_iter().map(|extent| Extent { file: extent.file, bytes: extent.bytes }).collect(),
            disk,
            shares: options.volumes.iter().map(|volume| self.share(volume)).collect::<Result<_>>()?,
            volumes: options.named_volumes.iter().map(attach).collect::<Result<_>>()?,
            is_for_template: false,
            snapshot,
            agent_port: berth_protocol::VSOCK_PORT,
            log: self.log,
        })
    }

    fn share(&self, volume: &Volume) -> Result<Share> {
        if !volume.host.is_dir() && !volume.host.is_file() {
            return Err(Error::invalid(format!(
                "the shared folder or file {} is gone; create it again",
                volume.host.display()
            )));
        }
        let owner = self.spec.owner;
        let share = Share {
            source: volume.host.clone(),
            target: volume.target(),
            read_only: volume.read_only,
            guest_uid: owner.uid,
            guest_gid: owner.gid,
            has_true_owners: self.spec.options.pod.is_some(),
        };
        match share.open() {
            Err(error) if error.raw_os_error() == Some(libc::ELOOP) => Err(Error::invalid(format!(
                "the shared path {} now leads through a link, which a guest may have made; put back what was there",
                volume.host.display()
            ))),
            opened => opened.map(|_| share).map_err(at(&volume.host)),
        }
    }
}
