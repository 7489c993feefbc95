//! Mounts a sandbox's shares, volumes and folders in memory.

mod copies;
mod place;
mod target;
mod volumes;

pub use copies::Copies;
pub use place::{Mount, Source, mount_all};
pub use volumes::Volumes;
