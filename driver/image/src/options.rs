//! What the caller of an import chooses, and what it hears.

use std::path::PathBuf;

use crate::digest::Digest;

#[derive(Debug, Clone)]
pub struct Options {
    /// The most that an image's layers may unpack to.
    pub max_bytes: u64,
    /// Registries besides those on loopback that may be spoken to without TLS.
    pub insecure_registries: Vec<String>,
    /// Folders like Docker's `certs.d`.
    pub certificate_folders: Vec<PathBuf>,
    /// A user and password to use instead of the stored ones.
    pub login: Option<(String, String)>,
    /// Where to look for busybox first.
    pub busybox: Vec<PathBuf>,
}

/// Hears how an import goes.
pub trait Progress: Sync {
    fn layer(&self, _stage: &'static str, _digest: &Digest, _done: u64, _total: u64) {}

    /// Ends the import, if it returns true.
    fn cancelled(&self) -> bool {
        false
    }
}

pub struct Silent;

impl Progress for Silent {}
