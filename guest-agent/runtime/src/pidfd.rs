//! A process named by a descriptor, so that its number cannot come to mean another.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::signal::Signal;
use tokio::io::Interest;

use crate::fd::Fd;

#[derive(Debug)]
pub struct Pidfd(OwnedFd);

impl Pidfd {
    pub fn open(pid: i32) -> io::Result<Self> {
        // SAFETY: the call takes no pointer, and returns a new descriptor that nothing else owns.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(Errno::result(libc::syscall(libc::SYS_pidfd_open, pid, 0))? as i32) }))
    }

    /// A process that has ended already needs no signal, so that is no error.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        // SAFETY: the one pointer argument may be null.
        let result = unsafe { libc::syscall(libc::SYS_pidfd_send_signal, self.0.as_raw_fd(), signal as i32, 0, 0) };
        match Errno::result(result) {
            Ok(_) | Err(Errno::ESRCH) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    pub async fn ended(&self) -> io::Result<()> {
        Fd::from_nonblocking(self.0.try_clone()?)?.when(Interest::READABLE, |_| Ok(())).await
    }
}

impl AsFd for Pidfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
