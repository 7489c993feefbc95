//! Brings a guest from nothing to ready: cold, from a template, or from a snapshot.
//!
//! `launch` forks the machine before there is a runtime. `setup` then makes its guest one sandbox.

mod disk;
mod launch;
mod setup;
mod template;
mod upload;
mod volumes;

pub use launch::{Launcher, Origin};
pub use setup::{Booting, boot_failure};
