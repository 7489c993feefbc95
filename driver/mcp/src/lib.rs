//! An MCP server on standard I/O: a front over the client. `docs/mcp.md` describes it.
//!
//! Without the feature `server` the crate has only the command, so that `berth` can show its help and hand it over.

mod command;
#[cfg(feature = "server")]
pub mod server;

pub use command::{COMMAND, McpArgs, command};
