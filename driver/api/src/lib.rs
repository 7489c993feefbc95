//! The HTTP API: a front over the client, which holds nothing that its death could lose. `docs/api.md` describes it.
//!
//! Without the feature `server` the crate has only the command, so that `berth` can show its help and hand it over.

mod command;
#[cfg(feature = "server")]
pub mod server;

pub use command::{ApiArgs, COMMAND, command};
