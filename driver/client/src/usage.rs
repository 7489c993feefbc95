//! What berth takes of the host's disk. Every file under its home and its cache is counted, and once only.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use berth_model::Result;
use berth_store::{ImageDisk, files};
use serde::Serialize;

use crate::client::Client;
use crate::kernel;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum UsageKind {
    Images,
    Sandboxes,
    Volumes,
    Snapshots,
    Templates,
    Kernels,
    /// Keys, records, the gateway's state, and what killed commands have left.
    Other,
}

impl UsageKind {
    pub const ALL: &[Self] =
        &[Self::Images, Self::Sandboxes, Self::Volumes, Self::Snapshots, Self::Templates, Self::Kernels, Self::Other];
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Usage {
    #[serde(rename = "type")]
    pub kind: UsageKind,
    pub name: String,
    /// What it shares with one that comes before it counts there.
    pub size_bytes: u64,
    /// It runs, is suspended, or is needed by something else.
    pub in_use: bool,
}

#[derive(Default)]
struct Tally {
    seen: HashSet<(u64, u64)>,
    all: Vec<Usage>,
}

impl Tally {
    /// What goes meanwhile counts as nothing.
    fn size(&mut self, path: &Path) -> Result<u64> {
        let Some(found) = files::if_present(path, path.symlink_metadata())? else { return Ok(0) };
        if !self.seen.insert((found.dev(), found.ino())) {
            return Ok(0);
        }
        let inside = if found.is_dir() { files::entries(path)? } else { Vec::new() };
        inside.iter().try_fold(found.blocks() * 512, |sum, entry| Ok(sum + self.size(&entry.path)?))
    }

    fn add(&mut self, kind: UsageKind, name: impl ToString, paths: &[impl AsRef<Path>], in_use: bool) -> Result {
        let size_bytes = paths.iter().map(|path| self.size(path.as_ref())).sum::<Result<u64>>()?;
        self.all.push(Usage { kind, name: name.to_string(), size_bytes, in_use });
        Ok(())
    }

    fn add_each(&mut self, kind: UsageKind, folder: &Path, in_use: impl Fn(&Path) -> bool) -> Result {
        let mut entries = files::entries(folder)?;
        entries.retain(|entry| !entry.name.starts_with('.'));
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        entries.iter().try_for_each(|entry| self.add(kind, &entry.name, &[&entry.path], in_use(&entry.path)))
    }
}

impl Client {
    pub fn usage(&self) -> Result<Vec<Usage>> {
        let (home, store) = (self.home(), self.images());
        let mut tally = Tally::default();
        let mut images = store.list()?;
        // A base comes before what is committed on it.
        images.sort_by_key(|record| ImageDisk::paths(&store.disk_path(&record.disk)).len());
        for record in images {
            let files = ImageDisk::paths(&store.disk_path(&record.disk));
            tally.add(UsageKind::Images, &record.name, &files, store.in_use(&record.disk))?;
        }
        for name in self.names()? {
            let folder = home.sandbox(&name);
            tally.add(
                UsageKind::Sandboxes,
                &name,
                &[folder.path()],
                folder.is_suspended() || folder.keeper_pid()?.is_some(),
            )?;
        }
        for name in home.volumes().names()? {
            let Ok(volume) = home.volumes().open(&name) else { continue };
            tally.add(UsageKind::Volumes, &name, &[volume.path()], !home.mounters(&name)?.is_empty())?;
        }
        tally.add_each(UsageKind::Snapshots, home.snapshots().folder(), |_| false)?;
        tally.add_each(UsageKind::Templates, home.templates().folder(), |_| false)?;
        let current = kernel::cached(self.settings());
        let chosen = self.settings().kernel.as_deref().unwrap_or(&current);
        tally
            .add_each(UsageKind::Kernels, &self.settings().cache.join("kernel"), |folder| chosen.starts_with(folder))?;
        tally.add(UsageKind::Other, "other", &[home.path().join("."), self.settings().cache.join(".")], true)?;
        Ok(tally.all)
    }
}
