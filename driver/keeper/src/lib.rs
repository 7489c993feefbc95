//! The keeper: one process for one generation of one sandbox. It alone changes the sandbox's state.
//!
//! [`rules`] decides, with no I/O and no clock. The rest are thin tasks on one thread, which tell the rules what has
//! happened and do what those ask. `run` starts the tasks and ends the generation.

mod agent;
mod backfill;
mod boot;
mod calls;
mod daemon;
pub mod egress;
mod exec;
mod expiry;
mod guest;
mod heartbeat;
mod journal;
mod log;
mod machine;
mod notices;
mod pod;
mod ports;
mod recorder;
mod relay;
mod room;
pub mod rules;
mod run;
mod secrets;
mod sessions;
mod shared;
mod signals;
mod standby;
mod steps;
mod trees;
mod update;

pub use daemon::main;
pub use machine::vmm::{machine_error, open_snapshot};
pub use standby::Standby;
