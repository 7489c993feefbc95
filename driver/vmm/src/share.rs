//! A host folder that a guest sees.

use std::path::PathBuf;

#[derive(Debug, Clone)]
pub struct Share {
    pub folder: PathBuf,
    pub read_only: bool,
    /// The guest's user and group that appear to own the invoking user's files.
    pub guest_uid: u32,
    pub guest_gid: u32,
}

impl Share {
    /// The name under which the guest mounts the share at this position.
    pub fn tag(index: usize) -> String {
        format!("share{index}")
    }
}
