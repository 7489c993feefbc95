//! Text from people, and text for people.

use std::path::Path;

use berth_client::user_input;
pub use berth_model::text::plain;

use crate::error::Result;

/// A size such as `512M`, `1.5g` or `4GiB`, in powers of 1024.
pub fn size(text: &str) -> Result<u64> {
    Ok(berth_model::text::size(text)?)
}

/// A signal by number or name, with or without `SIG`.
pub fn signal(text: &str) -> Result<u8> {
    Ok(berth_model::text::signal(text)?)
}

/// A file that a person wrote, without its byte-order mark.
pub fn read(path: &Path) -> Result<String> {
    Ok(user_input::read(path)?)
}

/// `NAME=VALUE`, or a bare `NAME` that takes its value from this process, if it has one.
pub fn variable(text: &str) -> Result<Option<(String, String)>> {
    Ok(user_input::variable(text)?)
}

/// A file in the format of Docker's `--env-file`: values are taken as they are, quotes and all.
pub fn env_file(path: &Path) -> Result<Vec<(String, String)>> {
    Ok(user_input::env_file(path)?)
}
