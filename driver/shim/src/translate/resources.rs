//! The shape of the VM for a container's limits.

use anyhow::Result;
use berth_client::Options;
use oci_spec::runtime::LinuxResources;

use super::refusal::refuse;
use crate::bundle::Bundle;

const MIB: u64 = 1 << 20;
const MAX_CPUS: usize = 32;
const LEAST_CPUS: f64 = 0.01;
const USUAL_PERIOD: u64 = 100_000;

pub fn resources(bundle: &Bundle) -> Option<&LinuxResources> {
    bundle.spec.linux().as_ref()?.resources().as_ref()
}

fn memory_limit(resources: &LinuxResources) -> Option<u64> {
    resources.memory().as_ref()?.limit()?.try_into().ok().filter(|bytes| *bytes > 0)
}

fn cpu_limit(resources: &LinuxResources) -> Option<f64> {
    let cpu = resources.cpu().as_ref()?;
    let period = cpu.period().filter(|period| *period > 0).unwrap_or(USUAL_PERIOD);
    cpu.quota().filter(|quota| *quota > 0).map(|quota| quota as f64 / period as f64)
}

/// Beyond the limit, a guest has room for its kernel, its agent and output that waits. Only what it uses costs the host.
fn guest_memory(limit: u64) -> u64 {
    let output = (limit / 6).min(256 * MIB);
    // Coarse, so that containers share templates.
    limit.saturating_add(output + limit / 48 + 80 * MIB).div_ceil(64 * MIB).saturating_mul(64 * MIB)
}

/// Without a limit, the settings' CPUs and memory stand. Returns the limit on memory.
pub fn shape(options: &mut Options, bundle: &Bundle) -> Result<Option<u64>> {
    let Some(resources) = resources(bundle) else { return Ok(None) };
    if let Some(pages) = resources.hugepage_limits().iter().flatten().find(|pages| pages.limit() > 0) {
        return Err(refuse(format_args!("huge pages (hugepages-{})", pages.page_size())));
    }
    if let Some(cpus) = cpu_limit(resources) {
        let most = std::thread::available_parallelism()?.get().min(MAX_CPUS);
        options.set_cpus(cpus.clamp(LEAST_CPUS, most as f64).try_into()?);
    }
    let limit = memory_limit(resources);
    // A limit may be above all that the node has.
    options.memory = limit.map_or(options.memory, guest_memory).min(nix::sys::sysinfo::sysinfo()?.ram_total());
    Ok(limit)
}

/// What an update leaves out stays as it is.
pub fn check_update(bundle: &Bundle, wanted: &LinuxResources) -> Result<()> {
    let present = resources(bundle);
    let changes_memory = memory_limit(wanted).is_some_and(|new| Some(new) != present.and_then(memory_limit));
    let changes_cpus = cpu_limit(wanted).is_some_and(|new| Some(new) != present.and_then(cpu_limit));
    if changes_memory || changes_cpus {
        return Err(refuse("new limits while it runs (resizePolicy: NotRequired)"));
    }
    Ok(())
}
