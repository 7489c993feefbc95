//! The `emulated` engine: QEMU runs the CPU and the disks, and our other devices join it over vhost-user.

mod features;
pub mod fs;
mod monitor;
pub mod qemu;
pub mod vsock;
