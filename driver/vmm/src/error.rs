//! Why a machine does not start, or ends.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}: {source}")]
    Host { action: &'static str, source: io::Error },
    #[error("the guest broke a virtio queue: {0}")]
    Queue(#[from] virtio_queue::Error),
    #[error("the guest's CPU stopped: {0}")]
    Cpu(String),
    #[error("the guest reset itself")]
    Reset,
    #[error("the guest halted")]
    Halted,
    #[error("QEMU has ended")]
    EmulatorEnded,
    #[error("the kernel does not load ({0}); name an uncompressed x86-64 vmlinux, or run `berth setup`")]
    Kernel(String),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
}

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("the snapshot has format {0}, which is newer than this berth; upgrade berth")]
    Version(u32),
    #[error("the snapshot's state is corrupt; remove it and take another")]
    Corrupt,
    #[error("the snapshot's memory file is truncated; remove it and take another")]
    Truncated,
    #[error("the snapshot was taken on an unlike CPU: {0}; restore it on a host like the one that took it")]
    UnlikeCpu(String),
    #[error("the snapshot's files failed: {0}")]
    Io(#[from] io::Error),
}

/// Names what was being done when the host failed.
pub(crate) trait During<T> {
    fn during(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: std::fmt::Display> During<T> for Result<T, E> {
    fn during(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|error| Error::Host { action, source: io::Error::other(error.to_string()) })
    }
}
