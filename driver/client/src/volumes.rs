//! Makes, lists and removes named volumes.

use berth_model::{Code, Error, Name, Result, Spec};
use berth_store::SandboxFolder;
use berth_store::files::{self, Wait};
use serde::Serialize;
use tracing::warn;

use crate::blocking;
use crate::client::Client;

const MIB: u64 = 1 << 20;
pub const DEFAULT_VOLUME_SIZE: u64 = 10 << 30;
const SIZES: std::ops::RangeInclusive<u64> = 16 * MIB..=4 << 40;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct VolumeInfo {
    pub name: String,
    pub created_at: Option<String>,
    /// As a guest sees it.
    pub size_bytes: u64,
    /// What it takes on the host.
    pub host_bytes: u64,
    /// The sandboxes that have it among their mounts.
    pub used_by: Vec<String>,
    /// Those of them that have it now, because they run or are suspended.
    pub held_by: Vec<String>,
}

impl Client {
    /// One that is there stays as it is. That is an error only if it has another size than the one asked for.
    pub async fn create_volume(&self, name: &Name, size: Option<u64>) -> Result {
        let bytes = size.unwrap_or(DEFAULT_VOLUME_SIZE) / MIB * MIB;
        if !SIZES.contains(&bytes) {
            return Err(Error::invalid("a volume has 16M to 4T; change --size"));
        }
        if self.make_volume(name, bytes).await? || size.is_none() {
            return Ok(());
        }
        match self.volume(name)?.size_bytes {
            present if present == bytes => Ok(()),
            present => {
                let why = format!(
                    "volume {name} is there already, with {} MiB; remove it, or choose another name",
                    present / MIB
                );
                Err(Error::new(Code::NameTaken, why))
            }
        }
    }

    async fn make_volume(&self, name: &Name, bytes: u64) -> Result<bool> {
        let (home, name) = (self.home(), name.clone());
        home.check()?;
        blocking::run(move || home.volumes().create(&name, bytes)).await
    }

    pub(crate) async fn create_missing_volumes(&self, spec: &Spec) -> Result {
        for mount in &spec.options.named_volumes {
            if self.make_volume(&mount.name, DEFAULT_VOLUME_SIZE).await? {
                warn!(
                    "made the volume {0}, of {1}G; to share a folder instead, write ./{0}",
                    mount.name,
                    DEFAULT_VOLUME_SIZE >> 30
                );
            }
        }
        Ok(())
    }

    /// The keeper has the last word, but a start that it refuses counts as a crash.
    pub(crate) fn check_volumes_are_free(&self, folder: &SandboxFolder, spec: &Spec) -> Result {
        for mount in &spec.options.named_volumes {
            let _one_at_a_time = self.home().volumes().open(&mount.name)?.lock()?;
            self.home().try_attach(folder, mount)?;
        }
        Ok(())
    }

    pub fn volume(&self, name: &Name) -> Result<VolumeInfo> {
        let volume = self.home().volumes().open(name)?;
        let (size_bytes, host_bytes) = volume.sizes()?;
        let mut used_by = Vec::new();
        let mut held_by = Vec::new();
        for mounter in self.home().mounters(name)? {
            used_by.push(mounter.folder.name().to_string());
            if mounter.folder.is_suspended() || mounter.folder.keeper_pid()?.is_some() {
                held_by.push(mounter.folder.name().to_string());
            }
        }
        // A sandbox's helper has its name.
        used_by.dedup();
        held_by.dedup();
        Ok(VolumeInfo {
            name: name.to_string(),
            created_at: volume.created_at()?,
            size_bytes,
            host_bytes,
            used_by,
            held_by,
        })
    }

    pub fn volumes(&self) -> Result<Vec<VolumeInfo>> {
        let infos = self.home().volumes().names()?.into_iter().map(|name| self.volume(&name));
        // One may have been removed meanwhile.
        infos.filter(|info| !info.as_ref().is_err_and(|error| error.code() == Code::NoSuchVolume)).collect()
    }

    /// It refuses one that any sandbox has among its mounts.
    pub fn remove_volume(&self, name: &Name) -> Result {
        let in_use =
            |by: &str| Error::new(Code::VolumeInUse, format!("volume {name} is used by {by}; remove that first"));
        let volume = self.home().volumes().open(name)?;
        let lock = volume.lock()?;
        if let Some(mounter) = self.home().mounters(name)?.first() {
            return Err(in_use(&format!("sandbox {}", mounter.folder.name())));
        }
        if volume.attach(false, Wait::No).is_err_and(|error| files::is_busy(&error)) {
            return Err(in_use("a sandbox that cannot be read"));
        }
        volume.remove(lock)
    }

    /// Removes each that no sandbox has among its mounts, and returns their names.
    pub fn prune_volumes(&self) -> Result<Vec<Name>> {
        self.home().volumes().sweep()?;
        let mut removed = Vec::new();
        for name in self.home().volumes().names()? {
            match self.remove_volume(&name) {
                Ok(()) => removed.push(name),
                Err(error) if matches!(error.code(), Code::VolumeInUse | Code::NoSuchVolume) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(removed)
    }
}
