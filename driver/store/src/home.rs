//! The top of berth's home.

use std::fs::File;
use std::path::{Path, PathBuf};

use berth_model::{Code, Error, Name, NamedVolume, Result, at};
use nix::sys::statfs::{NFS_SUPER_MAGIC, statfs};

use crate::files::Wait;
use crate::image_disk::ImageDisk;
use crate::notes::Notes;
use crate::receipts::Receipts;
use crate::sandbox::SandboxFolder;
use crate::snapshots::Snapshots;
use crate::ssh::SshKeys;
use crate::templates::Templates;
use crate::volumes::{Mounter, Volumes};
use crate::{expired, files};

#[derive(Debug, Clone)]
pub struct Home(PathBuf);

impl Home {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Fails if sandboxes cannot be kept here.
    pub fn check(&self) -> Result {
        let existing = self.0.ancestors().find(|folder| folder.exists()).unwrap_or(&self.0);
        if statfs(existing).map_err(at(existing))?.filesystem_type() != NFS_SUPER_MAGIC {
            return Ok(());
        }
        let why =
            "where a full disk shows only after writes are lost, and another host cannot tell that a sandbox runs";
        Err(Error::new(
            Code::Unsupported,
            format!("{} is on NFS, {why}; set BERTH_HOME to a local folder", self.0.display()),
        ))
    }

    pub fn sandbox(&self, name: &Name) -> SandboxFolder {
        SandboxFolder::new(self.0.join("sandboxes").join(name.to_string()), name.clone(), self.ssh())
    }

    /// In order. Some may be folders that a killed command has left.
    pub fn sandbox_names(&self) -> Result<Vec<Name>> {
        let entries = files::entries(&self.0.join("sandboxes"))?;
        let mut names: Vec<Name> = entries.iter().flat_map(|entry| entry.name.parse()).collect();
        names.sort();
        Ok(names)
    }

    pub fn volumes(&self) -> Volumes {
        Volumes::new(self.0.join("volumes"))
    }

    /// Each sandbox that has the volume among its mounts. One that cannot be read is passed over.
    pub fn mounters(&self, volume: &Name) -> Result<Vec<Mounter>> {
        let mut mounters = Vec::new();
        for name in self.sandbox_names()? {
            let sandbox = self.sandbox(&name);
            for folder in [sandbox.helper(), sandbox] {
                let mounts = match folder.spec() {
                    Ok(spec) => spec.options.named_volumes,
                    Err(error) if matches!(error.code(), Code::NoSuchSandbox | Code::Damaged | Code::NewerFormat) => {
                        continue;
                    }
                    Err(error) => return Err(error),
                };
                if let Some(mount) = mounts.iter().find(|mount| mount.name == *volume) {
                    mounters.push(Mounter { folder, read_only: mount.read_only });
                }
            }
        }
        Ok(mounters)
    }

    /// Opens a volume's disk for the sandbox in `own`, unless another holds it. The volume's lock must be held.
    ///
    /// `None` if a machine has it whose keeper has died. That machine follows at once.
    pub fn try_attach(&self, own: &SandboxFolder, mount: &NamedVolume) -> Result<Option<File>> {
        let NamedVolume { name, read_only, .. } = mount;
        let free = match self.volumes().open(name)?.attach(*read_only, Wait::No) {
            Err(error) if files::is_busy(&error) => None,
            file => Some(file?),
        };
        let others = self.mounters(name)?.into_iter().filter(|other| other.folder.path() != own.path());
        for other in others.filter(|other| !(*read_only && other.read_only)) {
            if other.folder.is_suspended() || (free.is_none() && other.folder.keeper_pid()?.is_some()) {
                return Err(other.holds(name));
            }
        }
        Ok(free)
    }

    /// The files that sandboxes and snapshots have below the newest of their image.
    pub fn lower_image_files(&self) -> Result<Vec<PathBuf>> {
        let mut lower = Vec::new();
        for holder in
            files::entries(&self.0.join("sandboxes"))?.into_iter().chain(files::entries(self.snapshots().folder())?)
        {
            lower.extend(ImageDisk::paths(&holder.path.join("image")).into_iter().rev().skip(1));
        }
        Ok(lower)
    }

    pub fn record_expiry(&self, name: &Name, why: &str) -> Result {
        expired::record(&self.0, name, why)
    }

    /// When and why a sandbox of that name last removed itself.
    pub fn expiry_of(&self, name: &Name) -> Result<Option<String>> {
        expired::find(&self.0, name)
    }

    pub fn snapshots(&self) -> Snapshots {
        Snapshots::new(self.0.join("snapshots"))
    }

    pub fn receipts(&self) -> Receipts {
        Receipts::new(self.0.join("receipts"))
    }

    pub fn notes(&self) -> Notes {
        Notes(self.0.join("notes"))
    }

    pub fn templates(&self) -> Templates {
        Templates::new(self.0.join("templates"))
    }

    pub fn ssh(&self) -> SshKeys {
        SshKeys::new(self.0.join("ssh"))
    }

    /// The folder of the image store.
    pub fn images(&self) -> PathBuf {
        self.0.join("images")
    }

    /// The OpenShell driver's folder, unless its gateway names another.
    pub fn gateway(&self) -> PathBuf {
        self.0.join("gateway")
    }
}
