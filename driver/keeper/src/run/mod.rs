//! One generation from start to end.
//!
//! `keep` takes the sandbox over and forks its machine. Only then is there a runtime, on which `tasks` runs.

mod keep;
mod tasks;
#[cfg(test)]
mod tests;

pub use keep::keep;
