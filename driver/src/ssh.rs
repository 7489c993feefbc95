//! The client options under which `NAME.berth` is an SSH host.

pub use berth_client::ssh::SUFFIX;

use crate::error::Result;
use crate::released::settings::Settings;

/// Lines of `ssh_config`, each also fit to follow `-o`.
pub fn options(settings: &Settings) -> Result<Vec<String>> {
    Ok(berth_client::ssh::options(&settings.to_client())?)
}
