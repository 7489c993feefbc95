//! The machine that a guest runs on.

mod console;
mod interface;
mod parts;
pub mod vmm;

pub use interface::{Death, Machine};
