//! berth's virtual machine monitor: the `kvm` engine, the `emulated` engine, and their devices.
//!
//! [`launch`] starts the processes of one machine and returns the sockets that lead to them. Each device is a
//! [`virtio::Device`], and all that is particular to x86 is in `arch`.

mod arch;
mod config;
pub mod confine;
pub mod control;
mod emulated;
mod error;
mod file_server;
pub mod host;
mod kvm;
mod launch;
mod process;
pub mod virtio;

pub use berth_files::Share;
pub use config::{Config, Engine, Volume};
pub use error::{Error, SnapshotError};
pub use kvm::snapshot::{Snapshot, SnapshotFiles};
pub use kvm::working_set::WorkingSet;
pub use launch::{Machine, Part, Role, launch};
