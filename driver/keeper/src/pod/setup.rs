//! Puts the keeper into its pod, and tells the guest of that.

use std::fs::{self, File};
use std::io;
use std::net::IpAddr;

use berth_model::{Pod, Result, at};
use berth_protocol::Extra;
use berth_runtime::interfaces::own_addresses;
use nix::sched::{CloneFlags, setns};

const OOM_SCORE: &str = "/proc/self/oom_score_adj";

/// The machine, which is forked later, inherits all of it.
pub fn enter(pod: &Pod) -> Result {
    for members in pod.cgroups.iter().map(|folder| folder.join("cgroup.procs")) {
        fs::write(&members, "0").map_err(at(&members))?;
    }
    fs::write(OOM_SCORE, pod.oom_score_adjustment.to_string()).map_err(at(OOM_SCORE))?;
    if let Some(path) = &pod.network_namespace {
        File::open(path).and_then(|file| Ok(setns(file, CloneFlags::CLONE_NEWNET)?)).map_err(at(path))?;
    }
    Ok(())
}

pub fn extras(pod: &Pod) -> Result<Vec<Extra>> {
    let mut extras = vec![Extra::Privileges(Box::new(pod.privileges.clone()))];
    extras.extend(pod.memory_limit.map(Extra::MemoryLimit));
    if pod.network_namespace.is_some() {
        let addresses = own_addresses().map_err(io::Error::from)?;
        extras.push(Extra::PodAddresses(addresses.into_iter().filter(is_for_guest).collect()));
    }
    for copy in &pod.copies {
        let is_folder = copy.host.metadata().map_err(at(&copy.host))?.is_dir();
        extras.push(Extra::Copy { target: copy.guest.clone(), is_folder, read_only: copy.read_only });
    }
    Ok(extras)
}

fn is_for_guest(address: &IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => !address.is_loopback(),
        IpAddr::V6(address) => !address.is_loopback() && !address.is_unicast_link_local(),
    }
}
