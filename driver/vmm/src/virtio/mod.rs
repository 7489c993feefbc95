//! The virtio devices. They know queues and guest memory, and nothing of the engine around them.

pub mod balloon;
pub mod block;
pub mod chain;
#[doc(hidden)]
pub mod mock;
pub mod vsock;

use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

pub const QUEUE_SIZE: u16 = 256;

pub(crate) const COMMON_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

/// What a driver learns of a device before it uses it.
#[derive(Debug, Clone)]
pub struct Identity {
    pub kind: u32,
    /// Beyond the common ones.
    pub features: u64,
    pub queues: usize,
    pub config: Vec<u8>,
}
