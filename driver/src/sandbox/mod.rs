//! A sandbox as its clients see it, and the files and calls that they share with its keeper.

pub mod call;
mod copy;
pub mod folder;
pub mod handle;
pub mod history;
pub mod info;
pub mod launch;
pub mod process;
pub mod snapshot;
pub mod spec;
