//! virtio-balloon, for free-page reporting alone: what the guest frees goes back to the host.

use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
use virtio_queue::Queue;

use super::{Identity, chain};
use crate::Memory;

const F_REPORTING: u64 = 1 << 5;
/// It follows the inflate and deflate queues, which stay unused because the target size is always zero.
pub const REPORTING_QUEUE: usize = 2;

pub fn identity() -> Identity {
    Identity { kind: VIRTIO_ID_BALLOON, features: F_REPORTING, queues: 3, config: vec![0; 16] }
}

/// Frees every reported range. `shared` tells whether guest memory is a shared file.
pub fn turn(memory: &Memory, queue: &mut Queue, shared: bool) -> Result<bool, virtio_queue::Error> {
    let advice = if shared { libc::MADV_REMOVE } else { libc::MADV_DONTNEED };
    chain::drain(queue, memory, |chain| {
        for slice in chain.writable.slices() {
            // SAFETY: whole pages within guest memory are dropped; their contents are the guest's affair, and no
            // Rust reference covers them. The kernel refuses an unaligned start.
            unsafe { libc::madvise(slice.ptr_guard_mut().as_ptr().cast(), slice.len() & !0xfff, advice) };
        }
        0
    })
}
