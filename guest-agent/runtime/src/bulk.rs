//! What makes a bulk stream cheaper, and is not worth its cost for any other.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::fcntl::{FcntlArg, fcntl};

/// Notices when a stream first moves as much at once as a pipe holds.
#[derive(Debug, Default)]
pub struct Bulk(AtomicBool);

impl Bulk {
    /// Notes a piece of `len` bytes. It is true at most once.
    pub fn begins(&self, len: usize) -> bool {
        len >= 64 << 10 && !self.0.swap(true, Ordering::Relaxed)
    }

    /// Notes a piece, and if it begins a bulk stream, grows `pipe` so that it needs fewer turns. A descriptor that is
    /// no pipe, or may not grow, stays as it is.
    pub fn grow_pipe(&self, len: usize, pipe: impl AsFd, bytes: i32) {
        if self.begins(len) && fcntl(&pipe, FcntlArg::F_GETPIPE_SZ).is_ok_and(|size| size < bytes) {
            let _ = fcntl(&pipe, FcntlArg::F_SETPIPE_SZ(bytes));
        }
    }
}

/// Makes the allocator keep a few frames' worth of freed memory. Otherwise each frame's pages are faulted in anew.
///
/// # Safety
///
/// The process must have one thread.
pub unsafe fn keep_freed_frames() {
    // SAFETY: the calls take no pointer, and no other thread is allocating.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
    }
}
