//! A new sandbox's blank disk.

use std::path::Path;

use berth_model::{Code, Error, Result};
use berth_store::{CacheEntry, SavedMachine, Templates, copy_sparse, make_file_system};
use tracing::{debug, warn};

/// Makes `disk` an empty ext4 file system. Copying a cached one is quicker than running `mke2fs`.
pub fn make_blank(templates: &Templates, bytes: u64, disk: &Path) -> Result {
    let cached = templates.entry(&format!("blank and growable {bytes}"))?;
    let tidied = match copy_cached(&cached, disk) {
        Ok(()) => cached.mark_used(),
        Err(error) => {
            debug!(%error, "no blank disk of this size is cached");
            if error.code() == Code::Damaged {
                cached.discard()?;
            }
            let staging = cached.stage()?;
            let blank = SavedMachine::at(staging.path()).disk();
            make_file_system(&blank, bytes)?;
            copy_sparse(&blank, disk)?;
            cached.publish(staging)
        }
    };
    if let Err(error) = tidied {
        warn!(%error, "cannot keep the cache of blank disks");
    }
    Ok(())
}

fn copy_cached(cached: &CacheEntry, disk: &Path) -> Result {
    if cached.saved().path().exists() && cached.verified_stamps()?.is_none() {
        return Err(Error::new(Code::Damaged, "the cached one has changed"));
    }
    copy_sparse(&cached.saved().disk(), disk)
}
