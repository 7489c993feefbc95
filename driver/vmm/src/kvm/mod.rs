//! The `kvm` engine.
//!
//! The main thread serves the vsock device and the keeper. Each vCPU has a thread, and so has each disk that is written,
//! so a slow one delays no channel and no other disk.

mod bus;
mod devices;
mod interrupt;
pub mod machine;
mod memory;
mod mmio;
pub mod snapshot;
mod vcpu;
mod worker;
pub mod working_set;
