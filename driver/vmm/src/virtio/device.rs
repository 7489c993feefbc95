//! What every virtio device is to its transport.

use std::os::fd::BorrowedFd;

use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::Queue;

use crate::error::Error;

pub type Memory = vm_memory::GuestMemoryMmap;

pub const QUEUE_SIZE: u16 = 256;
pub const COMMON_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

/// The transport calls `activate` and `serve` only while the driver has the device started, one call at a time, and
/// with as many queues as the identity asks for. All that is in them comes from the guest, and may be hostile.
pub trait Device: Send {
    /// Asked once, before the guest runs.
    fn identity(&self) -> Identity;

    /// What, besides a kick, gives it work.
    fn wakes_on(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Comes before the first `serve`, and again after each reset by the driver and after a restore.
    fn activate(&mut self) {}

    /// Waits for the work that it has going on other threads. Tells whether that leaves anything for `serve`.
    fn settle(&mut self) -> bool {
        false
    }

    /// Works on what the guest has put in the queues. An error ends the machine.
    fn serve(&mut self, memory: &Memory, queues: &mut [Queue]) -> Result<Turn, Error>;
}

/// What a driver learns of a device before it uses it.
#[derive(Debug, Clone)]
pub struct Identity {
    pub kind: u32,
    /// Beyond the common ones.
    pub features: u64,
    pub queues: usize,
    pub queue_size: u16,
    pub config: Vec<u8>,
}

impl Default for Identity {
    fn default() -> Self {
        Self { kind: 0, features: 0, queues: 0, queue_size: QUEUE_SIZE, config: Vec::new() }
    }
}

/// What is due after a device has been served.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Turn {
    pub interrupt: bool,
    /// Another turn is due at once.
    pub more: bool,
    /// A request has found the host's disk full, and stays in its queue until the next turn.
    pub stalled: bool,
}
