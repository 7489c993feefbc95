//! Frames over a socket. Both halves may be cancelled at any await without tearing a frame.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use berth_protocol::{Close, CloseReason, Frame, FrameError, HEADER_LEN, MAX_DATA, OLDEST_VERSION, Side, Stream};
use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWrite};
use tracing::{debug, warn};

use crate::fd::Fd;

/// What is read at once while the size of the next frame is unknown.
const PROBE: usize = 2048;

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("the connection ended")]
    Ended,
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Frame(#[from] FrameError),
}

impl LinkError {
    /// What this means for a channel whose peer is `side`.
    pub fn blame(&self, side: Side) -> Close {
        match self {
            Self::Ended | Self::Io(_) => Close::new(CloseReason::Disconnected, side),
            Self::Frame(error) => Close::violation(side, error),
        }
    }
}

#[derive(Debug)]
pub struct Link {
    pub reader: FrameReader,
    pub writer: FrameWriter,
}

impl Link {
    pub fn new(socket: Fd) -> Self {
        Self {
            reader: FrameReader { socket: socket.clone(), buffer: BytesMut::new() },
            writer: FrameWriter { socket, queue: VecDeque::new(), version: OLDEST_VERSION },
        }
    }

    pub async fn next(&mut self) -> Result<Frame, LinkError> {
        self.reader.next().await
    }

    pub async fn send(&mut self, frame: impl Into<Frame>) -> Result<(), LinkError> {
        self.writer.send(frame).await
    }
}

#[derive(Debug)]
pub struct FrameReader {
    socket: Fd,
    buffer: BytesMut,
}

impl FrameReader {
    pub async fn next(&mut self) -> Result<Frame, LinkError> {
        loop {
            if let Some(frame) = self.buffered()? {
                return Ok(frame);
            }
            // A large frame lands where it stays, and brings the next header along.
            let missing = Frame::missing(&self.buffer)?;
            let room = self.buffer.capacity() - self.buffer.len();
            if room < missing || (self.buffer.is_empty() && room < PROBE / 4) {
                let mut grown = BytesMut::with_capacity((self.buffer.len() + missing + HEADER_LEN).max(PROBE));
                grown.extend_from_slice(&self.buffer);
                self.buffer = grown;
            }
            if self.socket.read_buf(&mut self.buffer).await? == 0 {
                return Err(if self.buffer.is_empty() { LinkError::Ended } else { FrameError::Truncated.into() });
            }
        }
    }

    /// The next frame, if it has been read already.
    pub fn buffered(&mut self) -> Result<Option<Frame>, FrameError> {
        Frame::decode(&mut self.buffer)
    }

    /// Makes these the next frames again.
    pub fn put_back(&mut self, frames: Vec<Frame>) -> Result<(), FrameError> {
        let mut buffer = BytesMut::new();
        for frame in frames {
            let (header, payload) = frame.encode()?;
            buffer.extend_from_slice(&header);
            buffer.extend_from_slice(&payload);
        }
        buffer.extend_from_slice(&self.buffer);
        self.buffer = buffer;
        Ok(())
    }

    /// Whether `next` would return without reading.
    pub fn has_frame(&self) -> bool {
        Frame::missing(&self.buffer) == Ok(0)
    }

    pub fn socket(&self) -> &Fd {
        &self.socket
    }
}

#[derive(Debug)]
pub struct FrameWriter {
    socket: Fd,
    queue: VecDeque<Bytes>,
    version: u16,
}

impl FrameWriter {
    /// Messages are written in the oldest version of the protocol until the peers have agreed on a later one.
    pub fn set_version(&mut self, version: u16) {
        self.version = version;
    }

    /// Adds a frame to those that the next flush writes together.
    pub fn queue(&mut self, frame: impl Into<Frame>) -> Result<(), FrameError> {
        let frame = match frame.into() {
            Frame::Message(message) => Frame::Message(message.for_version(self.version)),
            other => other,
        };
        let (header, payload) = frame.encode()?;
        self.queue.push_back(Bytes::copy_from_slice(&header));
        if !payload.is_empty() {
            self.queue.push_back(payload);
        }
        Ok(())
    }

    /// Queues any number of bytes, in as many `Stdout` frames as they need.
    pub fn queue_output(&mut self, mut bytes: Bytes) {
        while !bytes.is_empty() {
            let part = bytes.split_to(bytes.len().min(MAX_DATA));
            self.queue(Frame::Output(Stream::Stdout, part)).expect("the part is within the limit");
        }
    }

    /// Bytes queued and not yet written.
    pub fn backlog(&self) -> usize {
        self.queue.iter().map(Bytes::len).sum()
    }

    pub async fn send(&mut self, frame: impl Into<Frame>) -> Result<(), LinkError> {
        self.queue(frame)?;
        Ok(self.flush().await?)
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        std::future::poll_fn(|context| self.poll_flush(context)).await
    }

    pub fn poll_flush(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.queue.is_empty() {
            let slices: Vec<_> = self.queue.iter().take(64).map(|part| IoSlice::new(part)).collect();
            let mut written = ready!(Pin::new(&mut self.socket).poll_write_vectored(context, &slices))?;
            while let Some(part) = self.queue.front_mut().filter(|_| written > 0) {
                let step = written.min(part.len());
                part.advance(step);
                written -= step;
                if part.is_empty() {
                    self.queue.pop_front();
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Writes what fits without waiting, for a peer that may not be reading. The rest stays queued.
    ///
    /// A failure is only logged: either the peer is gone, or the next read or flush meets the same error.
    pub fn send_now(&mut self, frame: impl Into<Frame>) {
        if let Err(error) = self.queue(frame) {
            warn!(%error, "cannot encode a frame");
        } else if let Poll::Ready(Err(error)) = self.poll_flush(&mut Context::from_waker(Waker::noop())) {
            debug!(%error, "a frame did not reach its peer");
        }
    }
}
