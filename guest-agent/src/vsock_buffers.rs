//! The sizes of a vsock connection's buffers.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::OnceLock;

use berth_protocol::Frame;
use berth_runtime::bulk::Bulk;
use berth_runtime::fd::Fd;
use berth_runtime::link::Link;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::sync::{Semaphore, SemaphorePermit};
use tracing::warn;

/// The vmm's window, which is twice Linux's default.
const WIDE: u64 = 512 << 10;
/// `SO_VM_SOCKETS_BUFFER_MAX_SIZE`, then `SO_VM_SOCKETS_BUFFER_SIZE`.
const OPTIONS: [i32; 2] = [2, 0];
/// Few windows are wide at once, because a stalled channel fills its own with the guest's memory.
static PLACES: Semaphore = Semaphore::const_new(8);

/// A link whose writer is woken by credit alone.
///
/// Linux otherwise also waits for half of the send buffer to be free, and the vmm gives packets back late to save
/// interrupts. That buffer's size is only a figure: credit bounds what is really held.
pub fn link(socket: Fd) -> Link {
    if let Err(error) = setsockopt(&socket, sockopt::SndBufForce, &(256 << 20)) {
        warn!(%error, "cannot enlarge a vsock connection's send buffer");
    }
    Link::new(socket)
}

/// A connection's window, which widens once it carries a bulk stream.
pub struct Window {
    socket: Fd,
    bulk: Bulk,
    place: OnceLock<SemaphorePermit<'static>>,
}

impl Window {
    pub fn of(link: &Link) -> Self {
        Self { socket: link.reader.socket().clone(), bulk: Bulk::default(), place: OnceLock::new() }
    }

    pub fn note(&self, frame: &Frame) {
        if let Frame::Input(data) | Frame::Output(_, data) = frame
            && self.bulk.begins(data.len())
            && PLACES.try_acquire().is_ok_and(|place| self.place.set(place).is_ok())
        {
            let (fd, size) = (self.socket.as_fd().as_raw_fd(), WIDE);
            for option in OPTIONS {
                // SAFETY: both options read one 64-bit integer.
                unsafe { libc::setsockopt(fd, libc::AF_VSOCK, option, (&raw const size).cast(), 8) };
            }
        }
    }
}
