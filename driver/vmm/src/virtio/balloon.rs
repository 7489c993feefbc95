//! virtio-balloon, for free-page reporting alone: what the guest frees goes back to the host.

use nix::errno::Errno;
use tracing::debug;
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
use virtio_queue::{Queue, QueueT};
use vm_memory::VolatileSlice;

use super::chain;
use super::device::{Device, Identity, Memory, Turn};
use crate::arch::layout::PAGE;
use crate::error::Error;

const F_REPORTING: u64 = 1 << 5;
/// It follows the inflate and deflate queues, which stay unused because the target size is always zero.
const REPORTING_QUEUE: usize = 2;

#[derive(Debug)]
pub struct Balloon;

impl Balloon {
    fn free(&self, range: &VolatileSlice<'_>) -> nix::Result<()> {
        let start = range.ptr_guard_mut().as_ptr().cast();
        // SAFETY: whole pages within guest memory are dropped; their contents are the guest's affair, and no Rust
        // reference covers them. The kernel refuses an unaligned start.
        Errno::result(unsafe { libc::madvise(start, range.len() / PAGE * PAGE, libc::MADV_DONTNEED) }).map(drop)
    }
}

impl Device for Balloon {
    fn identity(&self) -> Identity {
        Identity {
            kind: VIRTIO_ID_BALLOON,
            features: F_REPORTING,
            queues: 3,
            config: vec![0; 16],
            ..Identity::default()
        }
    }

    fn serve(&mut self, memory: &Memory, queues: &mut [Queue]) -> Result<Turn, Error> {
        let queue = &mut queues[REPORTING_QUEUE];
        // The guest gets no chain back before the end, so an honest one cannot keep this loop going.
        let mut used = Vec::new();
        while used.len() <= usize::from(queue.size())
            && let Some(chain) = chain::pop_or_arm(queue, memory)?
        {
            for range in chain.writable.slices() {
                if let Err(error) = self.free(range) {
                    debug!(%error, "kept pages that the guest had freed");
                }
            }
            used.push((chain.head, 0));
        }
        Ok(Turn { interrupt: chain::give_back(queue, memory, &used)?, ..Turn::default() })
    }
}
