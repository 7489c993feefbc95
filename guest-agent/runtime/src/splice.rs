//! Passes the bytes of a bulk stream from one socket to another through a pipe, by which the kernel copies none.

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::task::{Context, Poll};

use berth_protocol::{Frame, MAX_DATA};
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::fd::Fd;

/// Fewer bytes are quicker to copy than a pipe is to make.
pub(crate) const WORTH_A_PIPE: usize = 48 << 10;
/// Linux limits the room in all of a user's pipes together. Streams that find no place are copied.
static PLACES: Semaphore = Semaphore::const_new(4);

/// A frame that is only passed on. The end of its data may be in a pipe.
#[derive(Debug)]
pub struct Passing {
    pub frame: Frame,
    pub tail: Option<Tail>,
}

impl From<Frame> for Passing {
    fn from(frame: Frame) -> Self {
        Self { frame, tail: None }
    }
}

/// Bytes in a pipe of their own.
#[derive(Debug)]
pub struct Tail {
    outlet: OwnedFd,
    inlet: OwnedFd,
    len: usize,
    _place: SemaphorePermit<'static>,
}

impl Tail {
    /// `None` if there is no place or no descriptor for one.
    pub(crate) fn new() -> Option<Self> {
        let _place = PLACES.try_acquire().ok()?;
        let (outlet, inlet) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK).ok()?;
        fcntl(&inlet, FcntlArg::F_SETPIPE_SZ(MAX_DATA as i32)).ok()?;
        Some(Self { outlet, inlet, len: 0, _place })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Takes up to `most` bytes of what `source` has now. `WouldBlock` may also mean that the pipe is full.
    pub(crate) fn fill(&mut self, source: impl AsFd, most: usize) -> io::Result<usize> {
        let count = splice(source, None, &self.inlet, None, most, SpliceFFlags::SPLICE_F_NONBLOCK)?;
        self.len += count;
        Ok(count)
    }

    /// A pipe holds a fixed number of pieces, however small they are.
    pub(crate) fn is_full(&self) -> io::Result<bool> {
        use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
        Ok(poll(&mut [PollFd::new(self.inlet.as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO)? == 0)
    }

    pub(crate) fn into_bytes(self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.len];
        std::fs::File::from(self.outlet).read_exact(&mut bytes).map(|()| bytes)
    }

    /// Ready once all is in `sink`.
    pub(crate) fn poll_drain(&mut self, context: &mut Context<'_>, sink: &Fd) -> Poll<io::Result<()>> {
        while self.len > 0 {
            let write = |sink: &OwnedFd| splice(&self.outlet, None, sink, None, self.len, SpliceFFlags::empty());
            self.len -= std::task::ready!(sink.poll_write_with(context, write))?;
        }
        Poll::Ready(Ok(()))
    }
}
