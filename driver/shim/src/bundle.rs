//! A container as containerd describes it: its id, and the folder with its OCI spec.

use std::path::PathBuf;

use anyhow::{Context, Result};
use berth_client::Name;
use oci_spec::runtime::Spec;

const POD_ID: &str = "io.kubernetes.cri.sandbox-id";
const KIND: &str = "io.kubernetes.cri.container-type";
/// As `crictl ps` shows an id.
const SHORT_ID: usize = 13;

#[derive(Debug)]
pub struct Bundle {
    /// containerd's, which is not Kubernetes'.
    pub namespace: String,
    pub id: String,
    pub folder: PathBuf,
    pub spec: Spec,
}

impl Bundle {
    pub fn read(namespace: &str, id: &str, folder: PathBuf) -> Result<Self> {
        let file = folder.join("config.json");
        let spec = Spec::load(&file).with_context(|| format!("reading {}", file.display()))?;
        Ok(Self { namespace: namespace.into(), id: id.into(), folder, spec })
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.spec.annotations().as_ref()?.get(key).map(String::as_str)
    }

    /// The id of its pod's pause container.
    pub fn pod(&self) -> Option<&str> {
        self.annotation(POD_ID)
    }

    pub fn is_pause(&self) -> bool {
        self.annotation(KIND) == Some("sandbox")
    }

    /// One shim serves all containers that have the same.
    pub fn group(&self) -> &str {
        self.pod().unwrap_or(&self.id)
    }

    /// Tells its sandbox from another of the same name.
    pub fn identity(&self) -> String {
        format!("{}/{}", self.namespace, self.id)
    }

    pub fn sandbox_name(&self) -> Result<Name> {
        let is_digest = self.id.len() == 64 && self.id.bytes().all(|byte| byte.is_ascii_hexdigit());
        let name = if is_digest { self.id[..SHORT_ID].into() } else { format!("{}-{}", self.namespace, self.id) };
        name.parse().with_context(|| format!("{name:?} cannot name a sandbox; give the container a shorter id"))
    }
}
