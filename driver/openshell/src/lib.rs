//! The `vm` compute driver of an OpenShell gateway: a front over the client.
//!
//! Without the feature `server` the crate has only the command, so that `berth` can show its help and hand it over.

mod command;
#[cfg(feature = "server")]
pub mod server;

pub use command::{COMMAND, DRIVER_NAME, ServeArgs, as_command, command, refuse_newer};
