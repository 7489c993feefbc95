//! The top of berth's home.

use std::path::PathBuf;

use berth_model::{Name, Result};

use crate::files;
use crate::sandbox::SandboxFolder;
use crate::snapshots::Snapshots;
use crate::ssh::SshKeys;
use crate::templates::Templates;

#[derive(Debug, Clone)]
pub struct Home(PathBuf);

impl Home {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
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

    pub fn snapshots(&self) -> Snapshots {
        Snapshots::new(self.0.join("snapshots"))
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
