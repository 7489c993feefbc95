//! A helper's work on the guest's files. It runs as the user whose rights apply.

mod attributes;
mod entries;
mod failure;
mod folders;
mod job;
mod watch;
mod write;

pub use job::run;
