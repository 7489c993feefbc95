//! Makes a booted or restored guest one sandbox: its name, time, entropy, files and defaults.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use berth_protocol::{GUEST_IPV4, HOST_ALIAS, HOST_ALIAS_ADDRESS, Setup};
use nix::errno::Errno;
use nix::sys::time::TimeSpec;
use nix::time::ClockId;

use crate::agent::Agent;
use crate::children::Defaults;
use crate::confinement::Confinement;
use crate::disk::Disk;
use crate::extras::Extras;
use crate::files::{make_folder, put};
use crate::mounts::{self, Mount, Source};
use crate::{accounts, cgroup, fixtures, net, root};

const IPV6_GROUPS: &str = "ff02::1\tip6-allnodes\nff02::2\tip6-allrouters\n";

pub fn apply(agent: &Agent, setup: Setup) -> Result<()> {
    ClockId::CLOCK_REALTIME.set_time(TimeSpec::from_duration(setup.since_epoch)).context("setting the clock")?;
    reseed(setup.entropy).context("seeding the entropy pool")?;
    let disk = &agent.disk;
    let extras = agent.extras.lock();
    if extras.grows_disk {
        disk.tolerate(disk.grow().context("growing the disk"))?;
    }
    if extras.read_only_root {
        root::set_read_only("/", false)?;
    }
    write_names(disk, &setup, &extras.search_domains)?;
    // After a restore the rest is in place already.
    if agent.children.defaults.lock().env.is_empty() {
        furnish(agent, &setup, &extras)?;
    }
    if extras.read_only_root {
        root::set_read_only("/", true).context("making the root read-only")?;
    }
    let confinement = extras.privileges.clone().map(Confinement::new).transpose().context("confining the container")?;
    *agent.children.defaults.lock() = Defaults {
        env: [("HOSTNAME".into(), setup.hostname)].into_iter().chain(setup.env).collect(),
        workdir: setup.workdir,
        user: setup.user.unwrap_or_default(),
        limits: extras.limits.clone(),
        trust_env: Vec::new(),
        confinement: confinement.map(Arc::new),
    };
    disk.hand_over();
    Ok(agent.freezer.set_for_snapshot(false)?)
}

/// What a guest needs once, after its boot.
fn furnish(agent: &Agent, setup: &Setup, extras: &Extras) -> Result<()> {
    let disk = &agent.disk;
    if extras.read_only_root {
        agent.stores.make_read_only()?;
    }
    if let Some(addresses) = extras.pod_addresses.clone() {
        agent.network.join_pod(addresses, &agent.supervisor, agent.outbox.clone()).context("joining the pod")?;
    }
    fixtures::apply(agent, &setup.fixtures)?;
    if let Some(bytes) = extras.shm_size {
        root::resize_shm(bytes).context("sizing /dev/shm")?;
    }
    if let Some(thousandths) = extras.cpu_quota {
        cgroup::limit_cpu(thousandths).context("limiting the CPUs")?;
    }
    if let Some(bytes) = extras.memory_limit {
        agent.children.limit_memory(bytes).context("limiting the memory")?;
    }
    let mut all = extras.mounts.clone();
    for share in setup.shares.iter().cloned() {
        all.push(Mount { source: Source::Share(share.tag), target: share.target, read_only: share.read_only });
    }
    let user = || accounts::find(setup.user.as_ref()?).ok();
    *agent.children.shares.lock() =
        mounts::mount_all(disk, &agent.volumes, &agent.copies, &agent.supervisor, all, user)?;
    if let Some(user) = &setup.user {
        disk.tolerate(accounts::find(user).map(drop).map_err(Into::into))?;
    }
    if let Some(workdir) = &setup.workdir {
        disk.tolerate(make_folder(workdir).context("making the working folder"))?;
    }
    if extras.main_is_init {
        agent.children.init.leave_to_main().context("sharing the mounts")?;
    }
    Ok(())
}

/// Tells the guest its name, and where to look up others.
fn write_names(disk: &Disk, setup: &Setup, search_domains: &[String]) -> Result<()> {
    let name = &setup.hostname;
    nix::unistd::sethostname(name).context("setting the host name")?;
    let more: String = setup.fixtures.hosts.iter().map(|line| format!("{line}\n")).collect();
    let hosts = format!(
        "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n{IPV6_GROUPS}{GUEST_IPV4}\t{name}\n{HOST_ALIAS_ADDRESS}\t{HOST_ALIAS}\n{more}"
    );
    let search =
        if search_domains.is_empty() { String::new() } else { format!("search {}\n", search_domains.join(" ")) };
    let resolver = format!("nameserver {}\n{search}options edns0\n", net::RESOLVER.ip());
    for (path, text) in [("/etc/hostname", format!("{name}\n")), ("/etc/hosts", hosts), ("/etc/resolv.conf", resolver)]
    {
        disk.tolerate(put(path, 0o644, &text).with_context(|| format!("writing {path}")))?;
    }
    Ok(())
}

/// `struct rand_pool_info`, with its bytes.
#[repr(C)]
struct EntropyOffer {
    bits: i32,
    len: i32,
    bytes: [u8; 32],
}

/// Gives the kernel and the agent random streams that no other copy of this guest has.
fn reseed(entropy: [u8; 32]) -> Result<()> {
    const RNDADDENTROPY: u64 = 0x4008_5203;
    const RNDRESEEDCRNG: u64 = 0x5207;
    let random = File::open("/dev/urandom")?;
    let offer = EntropyOffer { bits: 256, len: 32, bytes: entropy };
    // SAFETY: the request reads the two counts, and then `len` bytes, which `offer` has.
    Errno::result(unsafe { libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, &offer) })?;
    // SAFETY: the request takes no argument.
    Errno::result(unsafe { libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG) })?;
    Ok(rand::rng().reseed()?)
}
