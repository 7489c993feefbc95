//! A helper's work on the guest's files. It runs as the user whose rights apply.

mod entries;
mod failure;
mod job;
mod watch;
mod write;

pub use job::run;
