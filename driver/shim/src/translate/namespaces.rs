//! What the containers of a pod have in common, and the namespaces that none of them can share.

use std::path::PathBuf;

use anyhow::Result;
use oci_spec::runtime::{LinuxNamespace, LinuxNamespaceType as Kind};

use super::refusal::refuse;
use crate::bundle::Bundle;

#[derive(Debug)]
pub struct Shared {
    pub network_namespace: Option<PathBuf>,
    pub hostname: Option<String>,
    /// By their paths under `/proc/sys`.
    pub sysctls: Vec<(String, String)>,
}

impl Shared {
    /// `bundle` is the pod's pause container, or a container that is in no pod.
    pub fn of(bundle: &Bundle) -> Result<Self> {
        let network = namespace(bundle, Kind::Network).ok_or_else(|| refuse("the host's network (hostNetwork)"))?;
        check(bundle)?;
        let sysctls = bundle.spec.linux().iter().flat_map(|linux| linux.sysctl()).flatten();
        Ok(Self {
            network_namespace: network.path().clone(),
            hostname: bundle.spec.hostname().clone().filter(|name| !name.is_empty()),
            sysctls: sysctls.map(|(name, value)| (name.replace('.', "/"), value.clone())).collect(),
        })
    }
}

fn namespace(bundle: &Bundle, kind: Kind) -> Option<&LinuxNamespace> {
    bundle.spec.linux().as_ref()?.namespaces().as_ref()?.iter().find(|namespace| namespace.typ() == kind)
}

pub fn check(bundle: &Bundle) -> Result<()> {
    let processes = namespace(bundle, Kind::Pid).ok_or_else(|| refuse("the host's processes (hostPID)"))?;
    if processes.path().is_some() {
        return Err(refuse("another container's processes (shareProcessNamespace, or a debugger's target)"));
    }
    if namespace(bundle, Kind::Ipc).is_none() {
        return Err(refuse("the host's IPC (hostIPC)"));
    }
    if namespace(bundle, Kind::User).is_some() {
        return Err(refuse("a user namespace (hostUsers: false)"));
    }
    Ok(())
}
