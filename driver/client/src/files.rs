//! Reaches a sandbox's files, whether or not it runs.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use berth_model::{Code, Error, Name, OnExpire, Options, Result, Spec, Tmpfs};
use tracing::warn;

use crate::client::{Client, Settled};
use crate::helper::{HelperDisk, helper_options};
use crate::sandbox::Sandbox;

/// The guest's kernel makes these anew at each boot.
const NOT_ON_DISK: [&str; 3] = ["/dev", "/proc", "/sys"];

/// What is to be done with the files.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Access<'a> {
    /// Those of the root, with nothing mounted on it.
    Compare,
    Read(&'a Path),
    Write(&'a Path),
}

impl Client {
    /// `work` gets the sandbox if that runs, and otherwise its helper.
    pub(crate) async fn with_files<T>(
        &self,
        name: &Name,
        access: Access<'_>,
        work: impl AsyncFnOnce(&Sandbox) -> Result<T>,
    ) -> Result<T> {
        let (folder, lock) = match self.settled(name).await? {
            Settled::Running(sandbox) => return work(&sandbox).await,
            Settled::Ended(folder, lock) => (folder, lock),
        };
        let spec = folder.spec()?;
        let disk = match access {
            _ if !folder.is_suspended() => HelperDisk::Own,
            Access::Read(_) | Access::Write(_) if spec.options.expiry.action == OnExpire::Suspend => {
                return work(&self.start_locked(folder, lock).await?).await;
            }
            Access::Compare | Access::Read(_) => HelperDisk::Copy,
            Access::Write(_) => {
                let message =
                    format!("sandbox {name} is suspended, so its disk takes no writes; run `berth start {name}`");
                return Err(Error::new(Code::Suspended, message));
            }
        };
        self.mend_image(&folder, &spec).await?;
        let options = options_for(&spec, access)?;
        let is_written = |name: &Name| spec.options.named_volumes.iter().any(|own| own.name == *name && !own.read_only);
        if let Some(volume) =
            options.named_volumes.iter().find(|volume| disk == HelperDisk::Copy && is_written(&volume.name))
        {
            let why = format!("sandbox {name} is suspended with volume {} open; run `berth start {name}`", volume.name);
            return Err(Error::new(Code::Suspended, why));
        }
        self.recover_volumes(&folder, &Spec { options: options.clone(), ..spec.clone() }).await?;
        let helper = self.boot_helper(&folder, &spec, options, disk).await?;
        let result = work(&helper).await;
        match (self.stop_helper(&folder, helper).await, access) {
            (Err(error), Access::Write(_)) => return result.and(Err(error)),
            (Err(error), _) if result.is_ok() => warn!(%error, "all was read, but the helper has failed since"),
            _ => {}
        }
        result
    }

    /// As [`Sandbox::copy_in`], and for a sandbox that does not run too. `owner` is `USER[:GROUP]`.
    pub async fn copy_in(
        &self,
        name: &Name,
        source: &Path,
        destination: &Path,
        owner: Option<&str>,
        progress: impl Fn(usize),
    ) -> Result {
        source.symlink_metadata().map_err(berth_model::at(source))?;

        let copy = async |sandbox: &Sandbox| sandbox.copy_in_as(source, destination, owner, progress).await;
        // It lands at the destination or in that, and so in no other mount there.
        let inside = destination.join(berth_runtime::copy::root_name(source));
        self.with_files(name, Access::Write(&inside), copy).await
    }

    /// As [`Sandbox::copy_out`], and for a sandbox that does not run too.
    pub async fn copy_out(&self, name: &Name, source: &Path, destination: &Path, progress: impl Fn(usize)) -> Result {
        let copy = async |sandbox: &Sandbox| sandbox.copy_out(source, destination, progress).await;
        self.with_files(name, Access::Read(source), copy).await
    }

    /// Unpacks a tar archive, which may be compressed, in a folder of the sandbox.
    pub async fn unpack_archive(
        &self,
        name: &Name,
        archive: impl Read + Send + 'static,
        folder: &Path,
        owner: Option<&str>,
        progress: impl Fn(usize),
    ) -> Result {
        let unpack = async |sandbox: &Sandbox| sandbox.unpack_archive(archive, folder, owner, progress).await;
        self.with_files(name, Access::Write(folder), unpack).await
    }

    /// Writes a file or a folder of the sandbox as a tar archive. That is as the guest has made it, and unchecked.
    pub async fn pack_archive(
        &self,
        name: &Name,
        source: &Path,
        archive: impl Write + Send + 'static,
        progress: impl Fn(usize),
    ) -> Result {
        let pack = async |sandbox: &Sandbox| sandbox.pack_archive(source, archive, progress).await;
        self.with_files(name, Access::Read(source), pack).await
    }
}

/// The helper gets the shares and volumes that the path leads into or holds. An empty read-only folder stands for every
/// other mount, so that a link into one cannot make a write vanish beneath it.
fn options_for(spec: &Spec, access: Access<'_>) -> Result<Options> {
    let own = &spec.options;
    let mut options = helper_options(spec);
    let (Access::Read(path) | Access::Write(path)) = access else { return Ok(options) };
    let writes = matches!(access, Access::Write(_));
    let concerns = |guest: &str| path.starts_with(guest) || Path::new(guest).starts_with(path);
    options.read_only = own.read_only;
    options.volumes = own.volumes.clone();
    options.volumes.retain(|share| concerns(&share.guest) || share.host.is_file());
    options.named_volumes = own.named_volumes.clone();
    options.named_volumes.retain(|volume| concerns(&volume.guest));
    options.named_volumes.iter_mut().for_each(|volume| volume.read_only |= !writes);

    let mounted = targets(&options);
    let in_memory = NOT_ON_DISK.into_iter().chain(own.tmpfs.iter().map(|tmpfs| tmpfs.guest.as_str()));
    if !mounted.iter().any(|target| path.starts_with(target))
        && let Some(folder) = in_memory.into_iter().find(|folder| path.starts_with(folder))
    {
        let name = &spec.name;
        return Err(Error::invalid(format!(
            "{folder} is there only while sandbox {name} runs; run `berth start {name}`"
        )));
    }
    let mut others = targets(own);
    others.retain(|other| !mounted.iter().any(|target| target.starts_with(other)));
    for other in &others {
        if !others.iter().any(|outer| outer != other && other.starts_with(outer)) {
            options.tmpfs.push(Tmpfs { guest: other.display().to_string(), options: "ro".into() });
        }
    }
    Ok(options)
}

fn targets(options: &Options) -> Vec<PathBuf> {
    let mut targets: Vec<_> = options.volumes.iter().map(|share| PathBuf::from(&share.guest)).collect();
    targets.extend(options.named_volumes.iter().map(|volume| PathBuf::from(&volume.guest)));
    targets.extend(options.tmpfs.iter().map(|tmpfs| PathBuf::from(&tmpfs.guest)));
    targets
}
