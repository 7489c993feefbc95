//! Any descriptor as a tokio stream: a pipe, a terminal, a vsock or a Unix socket.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{Shutdown, shutdown};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

/// Clones share the descriptor. One task at a time may read, and one may write.
#[derive(Debug, Clone)]
pub struct Fd(Arc<AsyncFd<OwnedFd>>);

impl Fd {
    /// Makes `fd` non-blocking.
    pub fn new(fd: impl Into<OwnedFd>) -> io::Result<Self> {
        let fd = fd.into();
        fcntl(&fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Self::from_nonblocking(fd)
    }

    pub fn from_nonblocking(fd: impl Into<OwnedFd>) -> io::Result<Self> {
        register(fd.into(), Interest::READABLE | Interest::WRITABLE).map(|fd| Self(Arc::new(fd)))
    }

    /// Also turns off Nagle's algorithm: a relay adds no delay of its own.
    pub fn from_tcp(stream: tokio::net::TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Self::from_nonblocking(stream.into_std()?)
    }

    /// Repeats `operation` each time that the descriptor becomes ready, until it does not block.
    pub async fn when<T>(&self, ready: Interest, operation: impl FnMut(&OwnedFd) -> io::Result<T>) -> io::Result<T> {
        self.0.async_io(ready, operation).await
    }

    /// Reads into the spare capacity of `buffer`, without waiting.
    pub fn read_now(&self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        let spare = buffer.spare_capacity_mut();
        // SAFETY: the pointer and the length describe memory that `buffer` owns.
        let count = checked(unsafe { libc::read(self.0.as_raw_fd(), spare.as_mut_ptr().cast(), spare.len()) })?;
        // SAFETY: the kernel has just initialised that many bytes of the spare capacity.
        unsafe { buffer.set_len(buffer.len() + count) };
        Ok(count)
    }

    /// Repeats `write` until it does not block.
    pub(crate) fn poll_write_with(
        &self,
        context: &mut Context<'_>,
        write: impl Fn(&OwnedFd) -> nix::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        // Trying first spares a new descriptor a turn of the event loop.
        match write(self.0.get_ref()) {
            Err(nix::Error::EAGAIN) => {}
            result => return Poll::Ready(Ok(result?)),
        }
        loop {
            let mut guard = ready!(self.0.poll_write_ready(context))?;
            let hung_up = guard.ready().is_write_closed();
            match guard.try_io(|fd| Ok(write(fd.get_ref())?)) {
                Ok(result) => return Poll::Ready(result),
                // A full terminal whose other side is closed reports both, for ever.
                Err(_) if hung_up => return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())),
                Err(_) => {}
            }
        }
    }

    /// Closes the write side of a socket.
    pub fn shut_write(&self) -> io::Result<()> {
        Ok(shutdown(self.0.as_raw_fd(), Shutdown::Write)?)
    }

    /// Completes once a socket is dead in both directions, even while unread data waits in it.
    pub async fn hung_up(&self) {
        // A second registration, with no interest in data, hears of nothing but hang-ups and errors.
        match self.as_fd().try_clone_to_owned().and_then(|fd| register(fd, Interest::PRIORITY)) {
            Ok(watcher) => {
                while let Ok(mut guard) = watcher.ready(Interest::PRIORITY).await {
                    if guard.ready().is_read_closed() {
                        break;
                    }
                    guard.clear_ready();
                }
            }
            // Out of descriptors: the next write finds the dead peer instead.
            Err(_) => std::future::pending().await,
        }
    }
}

fn register(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and unchanged for as long as it lives, and nothing here replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

fn checked(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get_ref().as_fd()
    }
}

impl AsyncRead for Fd {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            let mut guard = ready!(self.0.poll_read_ready(context))?;
            // SAFETY: `read` only ever initialises these bytes.
            let spare = unsafe { buffer.unfilled_mut() };
            let read = |fd: &AsyncFd<_>| {
                // SAFETY: the pointer and the length describe the unfilled part of `buffer`.
                checked(unsafe { libc::read(fd.as_raw_fd(), spare.as_mut_ptr().cast(), spare.len()) })
            };
            if let Ok(count) = guard.try_io(read) {
                let count = count?;
                // SAFETY: the kernel has just written that many bytes.
                unsafe { buffer.assume_init(count) };
                buffer.advance(count);
                return Poll::Ready(Ok(()));
            }
        }
    }
}

impl AsyncWrite for Fd {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_with(context, |fd| nix::sys::uio::writev(fd, data))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.shut_write())
    }
}
