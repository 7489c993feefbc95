//! Gives the caller a plain socket for a channel that carries a byte stream.

use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};

use berth_model::{Close, CloseReason, Side};
use berth_protocol::{Frame, Message};
use berth_runtime::fd::Fd;
use berth_runtime::link::{FrameReader, FrameWriter, Link};
use berth_runtime::relay::{Data, End, relay};
use bytes::Bytes;
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tracing::debug;

use crate::connection::unexpected;

const BUFFER: usize = 128 << 10;

/// An open TCP connection to a port in the guest.
#[derive(Debug)]
pub struct Tunnel(pub(crate) Link);

impl Tunnel {
    /// Relays until both directions have ended. If `stream` fails, the guest sees a reset. After any failure, the
    /// caller must not close `stream` cleanly.
    pub async fn join(self, stream: impl AsyncRead + AsyncWrite) -> Result<(), Close> {
        let Link { mut reader, mut writer } = self.0;
        let (source, sink) = tokio::io::split(stream);
        let relayed = tokio::try_join!(copy_outward(source, &mut writer), inward(sink, &mut reader));
        if let Err(close) = &relayed
            && close.by == Side::Client
        {
            writer.send_now(close.clone());
        }
        relayed.map(drop)
    }
}

async fn copy_outward(mut source: impl AsyncRead + Unpin, writer: &mut FrameWriter) -> Result<(), Close> {
    loop {
        let mut data = Vec::with_capacity(BUFFER);
        source.read_buf(&mut data).await.map_err(caller_left)?;
        if !pass_on(data.into(), writer).await {
            return Ok(());
        }
    }
}

/// No data is the end. Tells whether more can follow.
async fn pass_on(data: Bytes, writer: &mut FrameWriter) -> bool {
    let is_end = data.is_empty();
    let frame = if is_end { Message::InputEnd.into() } else { Frame::Input(data) };
    if let Err(error) = writer.send(frame).await {
        // The other direction tells why, unless that has ended. Then the caller's next write fails.
        debug!(%error, "a channel takes no more");
        return false;
    }
    !is_end
}

/// For a protocol that notices by itself when it is cut short.
pub fn plain(mut link: Link) -> io::Result<UnixStream> {
    let (near, far) = UnixStream::pair()?;
    let far = Fd::from_nonblocking(far.into_std()?)?;
    tokio::spawn(async move { relay(far, &mut link, End::Client, Data::Spliced, |_, _| {}).await });
    Ok(near)
}

/// A channel that breaks makes the caller's read fail with `ECONNRESET`.
///
/// A Unix socket is reset only if its peer closes with something unread. So one byte always stays unread on our side,
/// and what the caller writes is read by peeking past that.
pub fn resettable(link: Link) -> io::Result<UnixStream> {
    let (mut near, far) = std::os::unix::net::UnixStream::pair()?;
    near.write_all(&[0])?;
    near.set_nonblocking(true)?;
    let past_first: libc::c_int = 1;
    // SAFETY: the option reads one integer.
    Errno::result(unsafe {
        libc::setsockopt(far.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEEK_OFF, (&raw const past_first).cast(), 4)
    })?;
    tokio::spawn(carry(Fd::new(far)?, link));
    UnixStream::from_std(near)
}

async fn carry(socket: Fd, Link { mut reader, mut writer }: Link) {
    match tokio::try_join!(outward(&socket, &mut writer), inward(socket.clone(), &mut reader)) {
        Ok(_) => {
            if let Err(error) = socket.read_now(&mut Vec::with_capacity(1)) {
                debug!(%error, "a connection that ended cleanly may look reset");
            }
        }
        Err(close) if close.by == Side::Client => writer.send_now(close),
        Err(close) => debug!(%close, "a connection has broken"),
    }
}

fn caller_left(error: io::Error) -> Close {
    Close::new(CloseReason::Reset, Side::Client).because(error)
}

async fn outward(socket: &Fd, writer: &mut FrameWriter) -> Result<(), Close> {
    let mut buffer = vec![0; BUFFER];
    loop {
        let data = socket.when(Interest::READABLE, |fd| read_past_first(fd, &mut buffer)).await.map_err(caller_left)?;
        if !pass_on(data, writer).await {
            return Ok(());
        }
    }
}

fn read_past_first(socket: &OwnedFd, buffer: &mut [u8]) -> io::Result<Bytes> {
    let count = recv(socket.as_raw_fd(), buffer, MsgFlags::MSG_PEEK)?;
    let data = Bytes::copy_from_slice(&buffer[..count]);
    // Taking as many from the front leaves the last one.
    let mut left = count;
    while left > 0 {
        left -= recv(socket.as_raw_fd(), &mut buffer[..left], MsgFlags::empty())?;
    }
    Ok(data)
}

async fn inward(mut socket: impl AsyncWrite + Unpin, reader: &mut FrameReader) -> Result<(), Close> {
    loop {
        match reader.next().await {
            Ok(Frame::Output(_, data)) => {
                socket.write_all(&data).await.map_err(caller_left)?;
                socket.flush().await.map_err(caller_left)?;
            }
            Ok(Frame::Message(Message::OutputEnd(_))) => return socket.shutdown().await.map_err(caller_left),
            other => return Err(unexpected(other)),
        }
    }
}
