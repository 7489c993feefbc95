//! Joins a plain socket to a framed byte-stream channel, with each direction ending by itself.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::pin::pin;
use std::task::Poll;

use berth_protocol::{Close, CloseReason, Frame, FrameError, HEADER_LEN, MAX_DATA, Message, Side, Stream};
use bytes::Bytes;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncWriteExt, Interest};

use crate::fd::Fd;
use crate::link::{FrameReader, FrameWriter, Link};
use crate::splice::{Passing, Tail, WORTH_A_PIPE};

const SMALLEST_READ: usize = 2 << 10;

/// Reads a descriptor in chunks that grow with the traffic, and holds no buffer while it waits.
#[derive(Debug)]
pub struct Chunks {
    size: usize,
}

impl Default for Chunks {
    fn default() -> Self {
        Self { size: SMALLEST_READ }
    }
}

impl Chunks {
    /// Empty at the end of the stream.
    pub async fn read(&mut self, source: &Fd) -> io::Result<Vec<u8>> {
        source.when(Interest::READABLE, |_| self.read_now(source)).await
    }

    pub fn read_now(&mut self, source: &Fd) -> io::Result<Vec<u8>> {
        let mut chunk = Vec::with_capacity(self.size);
        self.follow(source.read_now(&mut chunk)?);
        Ok(chunk)
    }

    /// Frame and header together fill whole vsock packets.
    fn follow(&mut self, count: usize) {
        self.size = (count * 4).clamp(SMALLEST_READ, MAX_DATA - HEADER_LEN);
    }

    /// `None` unless the stream is a bulk one, and its next bytes are there and can be spliced.
    fn splice_now(&mut self, source: &Fd) -> io::Result<Option<Tail>> {
        let tail = if self.size >= WORTH_A_PIPE * 4 { Tail::new() } else { None };
        let Some(mut tail) = tail else { return Ok(None) };
        match tail.fill(source, self.size) {
            // Only a read can tell an end or a pause from TCP's urgent mark, and gets past that.
            Ok(0) => return Ok(None),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            count => self.follow(count?),
        }
        Ok(Some(tail))
    }

    async fn next_frame(&mut self, source: &Fd, end: End, data: Data) -> io::Result<Passing> {
        let next = |_: &_| {
            if data == Data::Spliced
                && let Some(tail) = self.splice_now(source)?
            {
                return Ok(Passing { frame: end.data_frame(Bytes::new()), tail: Some(tail) });
            }
            Ok(end.frame(self.read_now(source)?.into()).into())
        };
        source.when(Interest::READABLE, next).await
    }
}

/// How a relay moves the data of a bulk stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Data {
    /// The observer sees all of it.
    Copied,
    /// It pays between TCP and Unix sockets.
    Spliced,
}

/// Which end of the channel the plain socket is at.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum End {
    Client,
    Guest,
}

impl End {
    /// The near one and the far one.
    pub(crate) fn sides(self) -> (Side, Side) {
        if self == Self::Client { (Side::Client, Side::Guest) } else { (Side::Guest, Side::Client) }
    }

    pub(crate) fn data_frame(self, data: Bytes) -> Frame {
        match self {
            Self::Client => Frame::Input(data),
            Self::Guest => Frame::Output(Stream::Stdout, data),
        }
    }

    /// An empty chunk is the end of the stream.
    fn frame(self, chunk: Bytes) -> Frame {
        match (self, chunk.is_empty()) {
            (_, false) => self.data_frame(chunk),
            (Self::Client, true) => Message::InputEnd.into(),
            (Self::Guest, true) => Message::OutputEnd(Stream::Stdout).into(),
        }
    }

    /// The bytes that `frame` has for this end, or `None` if it ends them.
    pub(crate) fn data(self, frame: Frame) -> Result<Option<Bytes>, Close> {
        match (self, frame) {
            (Self::Guest, Frame::Input(data)) | (Self::Client, Frame::Output(Stream::Stdout, data)) => Ok(Some(data)),
            (Self::Guest, Frame::Message(Message::InputEnd))
            | (Self::Client, Frame::Message(Message::OutputEnd(Stream::Stdout))) => Ok(None),
            (_, Frame::Close(close)) => Err(close),
            _ => Err(Close::violation(self.sides().1, FrameError::Unexpected)),
        }
    }
}

/// Makes the closing of a TCP socket a reset, so that its peer cannot take it for a clean end.
pub fn abort(socket: &impl AsFd) {
    set_reset_on_close(socket, true);
}

/// Undoes [`abort`].
pub fn close_cleanly(socket: &impl AsFd) {
    set_reset_on_close(socket, false);
}

fn set_reset_on_close(socket: &impl AsFd, reset: bool) {
    if let Err(error) = setsockopt(socket, sockopt::Linger, &libc::linger { l_onoff: reset.into(), l_linger: 0 }) {
        tracing::warn!(%error, reset, "cannot choose how a socket closes");
    }
}

/// Awaits `work`, unless it has to wait and `socket` dies meanwhile.
pub async fn unless_hung_up<T>(socket: &Fd, work: impl Future<Output = T>) -> Option<T> {
    let mut work = pin!(work);
    if let Poll::Ready(result) = std::future::poll_fn(|context| Poll::Ready(work.as_mut().poll(context))).await {
        return Some(result);
    }
    // Watching costs a descriptor, which brief waits are spared.
    let watch = async {
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        socket.hung_up().await;
    };
    tokio::select! {
        biased;
        result = work => Some(result),
        () = watch => None,
    }
}

/// Relays until both directions have ended or one side aborts, and returns the reason.
/// `observe` sees every frame with the side that it came from.
pub async fn relay(socket: Fd, link: &mut Link, end: End, data: Data, observe: impl Fn(Side, &Passing)) -> Close {
    let (near, far) = end.sides();
    let first_to_end = parking_lot::Mutex::new(None);
    let outcome = {
        let mut outward = pin!(outward(&socket, &mut link.writer, end, data, &observe));
        let mut inward = pin!(inward(socket.clone(), &mut link.reader, end, data, &observe));
        let ended = |side| _ = first_to_end.lock().get_or_insert(side);
        tokio::select! {
            biased;
            result = &mut inward => match result {
                Ok(()) => {
                    ended(far);
                    outward.await.map_err(|failure| failure.unwrap_or(Close::new(CloseReason::Disconnected, far)))
                }
                // What the socket's peer sent before it died is still passed on.
                Err(Broken::Socket(close)) => Err(outward.await.err().flatten().unwrap_or(close)),
                Err(Broken::Channel(close)) => Err(close),
            },
            result = &mut outward => match result {
                Ok(()) => {
                    ended(near);
                    inward.await.map_err(Broken::reason)
                }
                Err(Some(close)) => Err(close),
                // The far side is gone, but what it sent first is still delivered.
                Err(None) => Err(inward.await.err().map_or(Close::new(CloseReason::Disconnected, far), Broken::reason)),
            },
        }
    };
    match outcome {
        Ok(()) => Close::new(CloseReason::Finished, first_to_end.into_inner().unwrap_or(near)),
        Err(close) => {
            if close.by == near {
                link.writer.send_now(close.clone());
            } else {
                settle(&socket).await;
            }
            abort(&socket);
            close
        }
    }
}

/// Gives a TCP peer a moment to take what was written, because a reset discards the rest.
pub async fn settle(socket: &impl AsFd) {
    nix::ioctl_read_bad!(unsent, libc::SIOCOUTQNSD, libc::c_int);
    // The kernel has no event for an emptied send queue.
    for pause in [1, 4, 15, 80, 400, 500] {
        let mut bytes = 0;
        // SAFETY: the request writes one integer, to which `bytes` points.
        if unsafe { unsent(socket.as_fd().as_raw_fd(), &mut bytes) }.is_err() || bytes == 0 {
            return;
        }
        tokio::time::sleep(std::time::Duration::from_millis(pause)).await;
    }
}

/// From the socket to the channel. Fails with `None` if the channel takes no more.
async fn outward(
    socket: &Fd,
    writer: &mut FrameWriter,
    end: End,
    data: Data,
    observe: impl Fn(Side, &Passing),
) -> Result<(), Option<Close>> {
    let near = end.sides().0;
    let mut chunks = Chunks::default();
    loop {
        let passing = chunks.next_frame(socket, end, data).await;
        let passing = passing.map_err(|error| Close::new(CloseReason::Reset, near).because(error))?;
        let last = matches!(passing.frame, Frame::Message(_));
        observe(near, &passing);
        let mut send = pin!(writer.pass(passing));
        let sent = match unless_hung_up(socket, &mut send).await {
            Some(sent) => sent,
            // Two clean ends hang a socket up too, and then its last bytes are still due.
            None if nix::sys::socket::getsockopt(socket, sockopt::SocketError) == Ok(0) => send.await,
            None => return Err(Some(Close::new(CloseReason::Reset, near))),
        };
        sent.map_err(|_| None)?;
        if last {
            return Ok(());
        }
    }
}

/// What failed. A `Close` from the channel may blame either side, so the reason alone does not tell.
enum Broken {
    Socket(Close),
    Channel(Close),
}

impl Broken {
    fn reason(self) -> Close {
        let (Self::Socket(close) | Self::Channel(close)) = self;
        close
    }
}

/// From the channel to the socket.
async fn inward(
    mut socket: Fd,
    reader: &mut FrameReader,
    end: End,
    data: Data,
    observe: impl Fn(Side, &Passing),
) -> Result<(), Broken> {
    let (near, far) = end.sides();
    let reset = |error: io::Error| Broken::Socket(Close::new(CloseReason::Reset, near).because(error));
    loop {
        let passing = match data {
            Data::Copied => reader.next().await.map(Passing::from),
            Data::Spliced => reader.next_passing().await,
        };
        let passing = passing.map_err(|error| Broken::Channel(error.blame(far)))?;
        observe(far, &passing);
        match end.data(passing.frame).map_err(Broken::Channel)? {
            Some(bytes) => socket.write_all(&bytes).await.map_err(reset)?,
            None => return socket.shut_write().map_err(reset),
        }
        if let Some(mut tail) = passing.tail {
            std::future::poll_fn(|context| tail.poll_drain(context, &socket)).await.map_err(reset)?;
        }
    }
}
