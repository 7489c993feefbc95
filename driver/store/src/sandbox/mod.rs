//! A sandbox's folder: its files and locks, its spec and its status.

mod folder;
mod lease;
mod secrets;
mod spec;
mod status;
mod suspension;

pub use folder::{SandboxFolder, SocketPath};
