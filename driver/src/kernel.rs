//! The guest kernel: where it is, and how `berth setup` builds it.

use std::path::{Path, PathBuf};

pub use berth_client::kernel::CONFIG;

use crate::error::Result;
use crate::host::ThisHost;
use crate::released::settings::Settings;

/// Where the kernel for this configuration is kept. Beside it are its `config` and a note of its `source`.
pub fn cached(settings: &Settings) -> PathBuf {
    berth_client::kernel::cached(&settings.to_client())
}

/// The kernel to boot: the one asked for, the setting's, the one built here, or the package's.
pub fn find(settings: &Settings, asked: Option<&Path>) -> Result<PathBuf> {
    Ok(berth_client::kernel::find(&settings.to_client(), &ThisHost, asked)?)
}

/// Builds the kernel, unless the cache has it from this source. `progress` hears each step.
pub fn build(settings: &Settings, source: Option<&Path>, force: bool, progress: impl Fn(&str)) -> Result<PathBuf> {
    Ok(berth_client::kernel::build(&settings.to_client(), &ThisHost, source, force, progress)?)
}
