//! Makes a booted or restored guest one sandbox: its name, time, entropy, files and defaults.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use berth_protocol::control::Setup;
use berth_protocol::{GUEST_IPV4, HOST_ALIAS, HOST_ALIAS_ADDRESS};
use nix::mount::MsFlags;
use nix::sys::time::TimeSpec;
use nix::time::ClockId;

use crate::children::Defaults;
use crate::root::{make_folder, mount_at};
use crate::{Agent, accounts, cgroup, fixtures, net};

pub fn apply(agent: &Arc<Agent>, setup: Setup) -> Result<()> {
    ClockId::CLOCK_REALTIME.set_time(TimeSpec::from_duration(setup.since_epoch)).context("setting the clock")?;
    reseed(setup.entropy).context("seeding the entropy pool")?;
    let name = &setup.hostname;
    nix::unistd::sethostname(name).context("setting the host name")?;
    let more: String = setup.fixtures.hosts.iter().map(|line| format!("{line}\n")).collect();
    let hosts = format!(
        "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n{GUEST_IPV4}\t{name}\n{HOST_ALIAS_ADDRESS}\t{HOST_ALIAS}\n{more}"
    );
    let resolver = format!("nameserver {}\noptions edns0\n", net::RESOLVER.ip());
    for (path, text) in [("/etc/hostname", format!("{name}\n")), ("/etc/hosts", hosts), ("/etc/resolv.conf", resolver)]
    {
        match put(path, 0o644, &text) {
            // A sandbox with a full disk must still start, so that its user can make room.
            Err(error) if error.kind() == io::ErrorKind::StorageFull => {}
            result => result.with_context(|| format!("writing {path}"))?,
        }
    }

    let mut defaults = agent.children.defaults.lock();
    // After a restore the rest is in place already.
    if defaults.env.is_empty() {
        fixtures::apply(agent, &setup.fixtures)?;
        for share in &setup.shares {
            let access = if share.read_only { MsFlags::MS_RDONLY } else { MsFlags::empty() };
            mount_at(&share.target, "virtiofs", &share.tag, access | MsFlags::MS_NODEV | MsFlags::MS_NOSUID, "")?;
        }
        setup.user.as_deref().map(accounts::find).transpose()?;
        setup.workdir.iter().try_for_each(make_folder).context("making the working folder")?;
    }
    let env = [("HOSTNAME".into(), setup.hostname)].into_iter().chain(setup.env).collect();
    *defaults = Defaults { env, workdir: setup.workdir, user: setup.user.unwrap_or_default() };
    Ok(cgroup::freeze_all(false)?)
}

/// Puts a file at `path`, whatever is there: nothing, another file or a link.
pub fn put(path: &str, mode: u32, text: &str) -> io::Result<()> {
    let unfinished = format!("{path}.berth");
    let create = || {
        File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(mode)
            .custom_flags(libc::O_NOFOLLOW)
            .open(&unfinished)
    };
    let mut file =
        create().or_else(|_| Path::new(path).parent().map_or(Ok(()), make_folder).and_then(|()| create()))?;
    file.write_all(text.as_bytes())?;
    file.set_permissions(fs::Permissions::from_mode(mode))?;
    // Renaming over a file would make ext4 write the new one out at once.
    let _ = fs::remove_file(path);
    fs::rename(unfinished, path)
}

/// Gives the kernel and the agent random streams that no other copy of this guest has.
fn reseed(entropy: [u8; 32]) -> Result<()> {
    nix::ioctl_write_ptr_bad!(add_entropy, 0x4008_5203, u8);
    nix::ioctl_none!(reseed_now, b'R', 7);
    let random = File::open("/dev/urandom")?;
    let offer = [&256_i32.to_ne_bytes()[..], &32_i32.to_ne_bytes(), &entropy].concat();
    // SAFETY: `offer` is a `rand_pool_info`: a count of bits, a length, and that many bytes. The other takes nothing.
    unsafe { add_entropy(random.as_raw_fd(), offer.as_ptr()).and_then(|_| reseed_now(random.as_raw_fd())) }?;
    Ok(rand::rng().reseed()?)
}
