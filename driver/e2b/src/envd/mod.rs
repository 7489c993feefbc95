//! Commands, terminals and files. In E2B a daemon in the guest serves these; here the agent does the work.

mod entries;
mod files;
mod input;
mod processes;
mod routes;
mod rpc;
mod signature;
mod transfer;
mod watch;

pub use routes::{PORT, serve};
