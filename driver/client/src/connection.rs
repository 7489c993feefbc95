//! One connection to a keeper: how it is made, and how an answer is read from it.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use berth_model::{Close, CloseReason, Error, Name, Result, Side, at};
use berth_protocol::{Frame, FrameError, Message};
use berth_runtime::fd::Fd;
use berth_runtime::link::{Link, LinkError};
use berth_store::SandboxFolder;
use bytes::Bytes;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, socket};
use serde::de::DeserializeOwned;

use crate::blocking;

/// `None` if no keeper listens.
pub async fn connect(folder: &SandboxFolder) -> Result<Option<Link>> {
    let path = folder.keeper_socket()?;
    let socket = match connect_now(path.as_ref()) {
        // The keeper's queue is full, so this waits for a place in it.
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            blocking::run(move || Ok(UnixStream::connect(&path))).await?.and_then(Fd::new)
        }
        socket => socket,
    };
    match socket {
        Ok(socket) => Ok(Some(Link::new(socket))),
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => Ok(None),
        Err(error) => Err(at(folder.path())(error)),
    }
}

/// A Unix socket connects at once or not at all, so the request need not wait for a turn of the event loop.
fn connect_now(path: &Path) -> io::Result<Fd> {
    let fd = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)?;
    nix::sys::socket::connect(fd.as_raw_fd(), &UnixAddr::new(path)?)?;
    Fd::from_nonblocking(fd)
}

/// The next part of an answer; `None` at its end.
pub async fn next_part(link: &mut Link, sandbox: &Name) -> Result<Option<Bytes>> {
    match link.next().await {
        Ok(Frame::Output(_, part)) => Ok(Some(part)),
        Ok(Frame::Close(Close { reason: CloseReason::Finished, .. })) => Ok(None),
        Ok(Frame::Message(Message::Refused(refusal))) => Err(refusal.into()),
        other => Err(Error::Disconnected { sandbox: sandbox.clone(), close: unexpected(other) }),
    }
}

pub async fn answer<T: DeserializeOwned>(link: &mut Link, sandbox: &Name) -> Result<T> {
    let mut json = Vec::new();
    while let Some(part) = next_part(link, sandbox).await? {
        json.extend(part);
    }
    Ok(serde_json::from_slice(&json).map_err(io::Error::from)?)
}

/// Why a channel is over, given what came instead of the frame that was due.
pub fn unexpected(instead: Result<Frame, LinkError>) -> Close {
    match instead {
        Ok(Frame::Close(close)) => close,
        Ok(_) => Close::violation(Side::Host, FrameError::Unexpected),
        Err(LinkError::Frame(error)) if error != FrameError::Truncated => Close::violation(Side::Host, error),
        Err(_) => Close::new(CloseReason::Disconnected, Side::Host).because("the keeper has ended"),
    }
}
