//! Mounts a sandbox's shares, volumes and folders in memory.

mod place;
mod target;
mod volumes;

pub use place::{Mount, Source, mount_all};
pub use volumes::Volumes;
