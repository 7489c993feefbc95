//! The virtio features that the vmm's devices offer under QEMU.

use vhost::vhost_user::VhostUserVirtioFeatures;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;

use crate::virtio::COMMON_FEATURES;

/// `EVENT_IDX` needs the guest's memory barriers, which QEMU leaves out on one thread, so a kick could be lost.
/// Without it these devices ask for every kick, and give every interrupt.
pub const FEATURES: u64 =
    COMMON_FEATURES & !(1 << VIRTIO_RING_F_EVENT_IDX) | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
