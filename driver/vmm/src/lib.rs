//! berth's virtual machine monitor: the `kvm` engine, the `emulated` engine, and their devices.
//!
//! [`launch`] starts the processes of one machine and returns the sockets that lead to them.

pub mod confine;
pub mod control;
mod emulated;
mod file_server;
pub mod host;
mod kvm;
mod launch;
pub mod virtio;

use std::io;

pub use kvm::snapshot::{Snapshot, SnapshotError, SnapshotFiles};
pub use launch::{Engine, Launch, Machine, Part, Role, Share, launch};

pub const MAX_VCPUS: u8 = 32;

type Memory = vm_memory::GuestMemoryMmap;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}: {source}")]
    Host { action: &'static str, source: io::Error },
    #[error("the guest broke a virtio queue: {0}")]
    Queue(#[from] virtio_queue::Error),
    #[error("the guest's CPU stopped: {0}")]
    Cpu(String),
    #[error("the kernel does not load ({0}); name an uncompressed x86-64 vmlinux, or run `berth setup`")]
    Kernel(String),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
}

/// Names what was being done when the host failed.
trait During<T> {
    fn during(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: std::fmt::Display> During<T> for Result<T, E> {
    fn during(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|error| Error::Host { action, source: io::Error::other(error.to_string()) })
    }
}
