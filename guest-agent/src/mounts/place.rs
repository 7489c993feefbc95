//! Puts each mount in its place.

use anyhow::{Context, Result};
use berth_protocol::accounts::User;
use berth_runtime::supervisor::Supervisor;
use nix::mount::{MsFlags, mount};

use super::copies::Copies;
use super::target;
use super::volumes::{Volumes, find_devices};
use crate::disk::Disk;
use crate::shares::{Barrier, Stage};

const PLAIN: MsFlags = MsFlags::MS_NODEV.union(MsFlags::MS_NOSUID);

#[derive(Debug, Clone)]
pub struct Mount {
    pub source: Source,
    pub target: String,
    pub read_only: bool,
}

#[derive(Debug, Clone)]
pub enum Source {
    /// With its name in the device for shares.
    Share(String),
    /// With its position among the volumes.
    Volume(u8),
    /// With its options.
    Tmpfs(String),
    Copy {
        number: u32,
        is_folder: bool,
    },
}

/// `user` gets a new volume that the image has no folder for. Returns the barrier of the shares, if there are any.
pub fn mount_all(
    disk: &Disk,
    volumes: &Volumes,
    copies: &Copies,
    supervisor: &Supervisor,
    mut mounts: Vec<Mount>,
    user: impl Fn() -> Option<User>,
) -> Result<Option<Barrier>> {
    // That needs /sys, which one of these may cover.
    if mounts.iter().any(|mount| matches!(mount.source, Source::Volume(_))) {
        find_devices().context("looking for the volumes' disks")?;
    }
    let has_shares = mounts.iter().any(|mount| matches!(mount.source, Source::Share(_)));
    let stage = has_shares.then(|| Stage::mount(supervisor)).transpose().context("mounting the shares")?;
    // An outer folder is mounted before those inside it.
    mounts.sort_by_key(|mount| mount.target.len());
    for Mount { source, target, read_only } in &mounts {
        let mount_one = || {
            let staged = match (source, &stage) {
                (Source::Share(tag), Some(stage)) => stage.path(tag),
                (Source::Copy { number, is_folder }, _) => copies.stage(*number, *is_folder)?,
                _ => String::new(),
            };
            let is_folder = staged.is_empty() || std::fs::metadata(&staged)?.is_dir();
            let was_there = target::prepare(disk, is_folder, target)?;
            if let Some(stage) = &stage {
                stage.settle()?;
            }
            match source {
                Source::Share(_) => Ok(bind(&staged, target, *read_only)?),
                Source::Copy { .. } => Ok(bind(&staged, target, false)?),
                Source::Volume(position) => {
                    let owner = if was_there { None } else { user() };
                    volumes.mount(*position, target, *read_only, owner)
                }
                Source::Tmpfs(options) => mount_tmpfs(target, options),
            }
        };
        mount_one().with_context(|| format!("mounting {target}"))?;
    }
    // Only now, since a copy is still empty, and what is mounted inside it has had to make its own place.
    for copy in mounts.iter().filter(|mount| mount.read_only && matches!(mount.source, Source::Copy { .. })) {
        make_read_only(&copy.target).with_context(|| format!("making {} read-only", copy.target))?;
    }
    copies.unstage().context("hiding the copies")?;
    stage.map(Stage::finish).transpose()
}

fn bind(source: &str, target: &str, read_only: bool) -> nix::Result<()> {
    let nothing = None::<&str>;
    mount(Some(source), target, nothing, MsFlags::MS_BIND, nothing)?;
    if read_only { make_read_only(target) } else { Ok(()) }
}

fn make_read_only(target: &str) -> nix::Result<()> {
    let nothing = None::<&str>;
    mount(nothing, target, nothing, MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY | PLAIN, nothing)
}

/// As in Docker, it allows no programs, setuid or devices unless its options do.
fn mount_tmpfs(target: &str, options: &str) -> Result<()> {
    let mut flags = PLAIN | MsFlags::MS_NOEXEC;
    let mut rest = Vec::new();
    for option in options.split(',').filter(|option| !option.is_empty()) {
        match option {
            "ro" | "rw" => flags.set(MsFlags::MS_RDONLY, option == "ro"),
            "noexec" | "exec" => flags.set(MsFlags::MS_NOEXEC, option == "noexec"),
            "nosuid" | "suid" => flags.set(MsFlags::MS_NOSUID, option == "nosuid"),
            "nodev" | "dev" => flags.set(MsFlags::MS_NODEV, option == "nodev"),
            "noatime" => flags |= MsFlags::MS_NOATIME,
            other => rest.push(other),
        }
    }
    mount(Some("tmpfs"), target, Some("tmpfs"), flags, Some(rest.join(",").as_str()))
        .with_context(|| format!("a tmpfs does not take the options {options:?}"))
}
