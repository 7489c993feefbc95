//! What a sandbox has beyond its `Setup`, sorted by who needs it.

use std::net::IpAddr;

use berth_protocol::{Extra, Privileges};

use crate::mounts::{Mount, Source};
use crate::spawn::Limit;

#[derive(Debug, Default)]
pub struct Extras {
    pub mounts: Vec<Mount>,
    pub shm_size: Option<u64>,
    pub limits: Vec<Limit>,
    pub read_only_root: bool,
    pub search_domains: Vec<String>,
    pub cpu_quota: Option<u32>,
    pub grows_disk: bool,
    pub main_is_init: bool,
    pub privileges: Option<Privileges>,
    pub memory_limit: Option<u64>,
    pub pod_addresses: Option<Vec<IpAddr>>,
}

impl From<Vec<Extra>> for Extras {
    fn from(list: Vec<Extra>) -> Self {
        let mut extras = Self::default();
        let (mut volumes, mut copies) = (0, 0);
        for extra in list {
            match extra {
                Extra::Volume { target, read_only } => {
                    extras.mounts.push(Mount { target, read_only, source: Source::Volume(volumes) });
                    volumes += 1;
                }
                Extra::Tmpfs { target, options } => {
                    extras.mounts.push(Mount { target, read_only: false, source: Source::Tmpfs(options) });
                }
                Extra::ShmSize(bytes) => extras.shm_size = Some(bytes),
                Extra::Limit { resource, soft, hard } => {
                    extras.limits.push(Limit { resource, soft_and_hard: [soft, hard] });
                }
                Extra::ReadOnlyRoot => extras.read_only_root = true,
                Extra::SearchDomain(domain) => extras.search_domains.push(domain),
                Extra::CpuQuota(thousandths) => extras.cpu_quota = Some(thousandths),
                Extra::GrowDisk => extras.grows_disk = true,
                Extra::MainIsInit => extras.main_is_init = true,
                Extra::Privileges(privileges) => extras.privileges = Some(*privileges),
                Extra::MemoryLimit(bytes) => extras.memory_limit = Some(bytes),
                Extra::PodAddresses(addresses) => extras.pod_addresses = Some(addresses),
                Extra::Copy { target, is_folder, read_only } => {
                    extras.mounts.push(Mount { target, read_only, source: Source::Copy { number: copies, is_folder } });
                    copies += 1;
                }
            }
        }
        extras
    }
}
