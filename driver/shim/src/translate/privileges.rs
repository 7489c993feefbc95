//! What a container's processes may do in their guest.

use anyhow::{Context, Result};
use berth_client::{CapabilitySets, Privileges};
use oci_spec::runtime::{Capabilities, LinuxCapabilities, Process, Spec};

use super::refusal::refuse;
use super::seccomp;

/// In the order of their numbers in Linux.
#[rustfmt::skip]
const CAPABILITIES: [&str; 41] = [
    "CHOWN", "DAC_OVERRIDE", "DAC_READ_SEARCH", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "SETPCAP",
    "LINUX_IMMUTABLE", "NET_BIND_SERVICE", "NET_BROADCAST", "NET_ADMIN", "NET_RAW", "IPC_LOCK", "IPC_OWNER",
    "SYS_MODULE", "SYS_RAWIO", "SYS_CHROOT", "SYS_PTRACE", "SYS_PACCT", "SYS_ADMIN", "SYS_BOOT", "SYS_NICE",
    "SYS_RESOURCE", "SYS_TIME", "SYS_TTY_CONFIG", "MKNOD", "LEASE", "AUDIT_WRITE", "AUDIT_CONTROL", "SETFCAP",
    "MAC_OVERRIDE", "MAC_ADMIN", "SYSLOG", "WAKE_ALARM", "BLOCK_SUSPEND", "AUDIT_READ", "PERFMON", "BPF",
    "CHECKPOINT_RESTORE",
];
/// containerd adds its own profile unasked. That guards the node's kernel, which a guest's processes never call.
const NO_APPARMOR: [&str; 3] = ["", "unconfined", "cri-containerd.apparmor.d"];

pub fn of(spec: &Spec, process: &Process) -> Result<Privileges> {
    if let Some(profile) = process.apparmor_profile().as_deref().filter(|profile| !NO_APPARMOR.contains(profile)) {
        return Err(refuse(format_args!("the AppArmor profile {profile}")));
    }
    let linux = spec.linux().as_ref().context("the container is not for Linux")?;
    let is_read_only = |options: &Option<Vec<String>>| options.iter().flatten().any(|option| option == "ro");
    let kernels = spec.mounts().iter().flatten().filter(|mount| {
        matches!(mount.typ().as_deref(), Some("sysfs" | "cgroup" | "cgroup2")) && is_read_only(mount.options())
    });
    let kernels = kernels.map(|mount| mount.destination().display().to_string());
    Ok(Privileges {
        groups: process.user().additional_gids().clone().unwrap_or_default(),
        capabilities: process.capabilities().as_ref().map(sets).transpose()?.unwrap_or_default(),
        no_new_privileges: process.no_new_privileges().unwrap_or(false),
        seccomp: linux.seccomp().as_ref().map(seccomp::compile).transpose()?.unwrap_or_default(),
        read_only_paths: kernels.chain(linux.readonly_paths().iter().flatten().cloned()).collect(),
        masked_paths: linux.masked_paths().clone().unwrap_or_default(),
    })
}

fn sets(all: &LinuxCapabilities) -> Result<CapabilitySets> {
    Ok(CapabilitySets {
        bounding: bits(all.bounding())?,
        effective: bits(all.effective())?,
        permitted: bits(all.permitted())?,
        inheritable: bits(all.inheritable())?,
        ambient: bits(all.ambient())?,
    })
}

fn bits(set: &Option<Capabilities>) -> Result<u64> {
    set.iter().flatten().try_fold(0, |bits, capability| {
        let name = capability.to_string();
        let number = CAPABILITIES.iter().position(|known| *known == name.trim_start_matches("CAP_"));
        Ok(bits | 1 << number.ok_or_else(|| refuse(format_args!("the capability {name}")))?)
    })
}
