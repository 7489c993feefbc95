//! What a new sandbox starts from: a blank disk, or a snapshot of a guest that has booted on one.
//!
//! A template is taken before the guest is told its name, its environment or any key, so it holds nothing of a user's.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use berth_image::Digest;
use berth_vmm::Snapshot;

use super::Keeper;
use super::machine::Machine;
use crate::error::{Result, at, invalid};
use crate::sandbox::snapshot::open_machine;
use crate::stored::{self, Staging};
use crate::{Engine, text};

/// The least recently used go first.
const KEPT: usize = 12;

/// Enough of a file's metadata to tell that it has not changed.
fn stamp(path: &Path) -> Option<String> {
    path.metadata().ok().map(|file| format!("{} {} {}.{}\n", file.ino(), file.len(), file.mtime(), file.mtime_nsec()))
}

fn stamps(folder: &Path) -> Option<String> {
    ["state", "memory", "disk"].iter().map(|name| stamp(&folder.join(name))).collect()
}

/// Files here are not synced, so each is good only until the host reboots.
fn cache_path(home: &Path, key: &str) -> PathBuf {
    let host_boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    home.join("templates").join(&Digest::of(format!("{host_boot}{key}").as_bytes()).hex()[..32])
}

fn publish(staging: Staging, path: &Path) {
    // If another keeper was quicker, its copy stands.
    let _ = staging.publish(path);
    let mut all: Vec<_> = stored::entries(&path.with_file_name(""))
        .filter(|(name, _)| !name.starts_with('.'))
        .map(|(_, path)| path)
        .collect();
    all.sort_by_cached_key(|path| std::cmp::Reverse(path.metadata().and_then(|folder| folder.modified()).ok()));
    all.iter().skip(KEPT).for_each(|path| _ = fs::remove_dir_all(path));
}

fn touch(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.set_modified(SystemTime::now()));
}

pub struct Template(PathBuf);

impl Template {
    /// The template for this sandbox, if it can use one. The key is all that the booted guest depends on.
    pub fn of(keeper: &Keeper) -> Option<Self> {
        let (options, boot) = (&keeper.spec.options, &keeper.boot);
        if boot.engine != Engine::Kvm || options.cold || !options.volumes.is_empty() {
            return None;
        }
        let berth = concat!(env!("CARGO_PKG_VERSION"), env!("BERTH_AGENT_HASH"));
        let key = format!(
            "{berth} {} {} {} {} {}",
            stamp(&boot.kernel)?,
            keeper.spec.image_disk,
            options.cpus,
            options.memory,
            options.disk
        );
        Some(Self(cache_path(&boot.home, &key)))
    }

    /// Opens the template and copies its disk to `disk`. A damaged one is discarded.
    pub fn take(&self, disk: &Path) -> Option<Snapshot> {
        let recorded = || {
            fs::read_to_string(self.0.join("stamps")).ok().filter(|recorded| Some(recorded) == stamps(&self.0).as_ref())
        };
        let Some((before, snapshot)) = recorded().and_then(|before| Some((before, open_machine(&self.0).ok()?))) else {
            self.discard();
            return None;
        };
        stored::copy_sparse(&self.0.join("disk"), disk).ok()?;
        // Memory and disk must be of one template, and this one may have been replaced meanwhile.
        if recorded() != Some(before) {
            return fs::remove_file(disk).ok().and(None);
        }
        touch(&self.0);
        Some(snapshot)
    }

    pub fn discard(&self) {
        let _ = fs::remove_dir_all(&self.0);
    }

    pub async fn save(&self, machine: &Machine, disk: &Path) -> Result {
        let staging = Staging::new(&self.0.with_file_name(""))?;
        machine.set_paused(true).await?;
        let saved =
            machine.save(staging.path()).await.and_then(|()| stored::copy_sparse(disk, &staging.path().join("disk")));
        machine.set_paused(false).await?;
        saved?;
        fs::write(staging.path().join("stamps"), stamps(staging.path()).unwrap_or_default())?;
        publish(staging, &self.0);
        Ok(())
    }
}

/// Makes `disk` an empty ext4 file system. Copying a cached one is quicker than running `mke2fs`.
pub fn blank_disk(home: &Path, bytes: u64, disk: &Path) -> Result {
    let cached = cache_path(home, &format!("blank {bytes}"));
    if stored::copy_sparse(&cached.join("disk"), disk).is_ok() {
        touch(&cached);
        return Ok(());
    }
    let staging = Staging::new(&cached.with_file_name(""))?;
    let blank = staging.path().join("disk");
    stored::private().open(&blank).and_then(|file| file.set_len(bytes)).map_err(at(&blank))?;
    // A new sparse file reads as zeros, so nothing needs clearing.
    let output = Command::new("mke2fs")
        .args([
            "-q",
            "-F",
            "-t",
            "ext4",
            "-b",
            "4096",
            "-I",
            "256",
            "-i",
            "8192",
            "-m",
            "0",
            "-O",
            "^resize_inode,sparse_super2",
        ])
        .args(["-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0,root_owner=0:0"])
        .arg(&blank)
        .env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or("/usr/bin".into())))
        .output()
        .or_else(|error| invalid(format!("cannot run mke2fs: {error}; install e2fsprogs")))?;
    if !output.status.success() {
        return invalid(format!(
            "mke2fs failed: {}; check that BERTH_HOME has room",
            text::plain(String::from_utf8_lossy(&output.stderr).trim())
        ));
    }
    stored::copy_sparse(&blank, disk)?;
    publish(staging, &cached);
    Ok(())
}
