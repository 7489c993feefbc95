//! Frames over a socket. Both halves may be cancelled at any await without tearing a frame.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use berth_protocol::channel::{Close, CloseReason, Side};
use berth_protocol::frame::{Frame, FrameError, HEADER_LEN};
use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWrite};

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
            writer: FrameWriter { socket, queue: VecDeque::new() },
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
}

impl FrameWriter {
    /// Adds a frame to those that the next flush writes together.
    pub fn queue(&mut self, frame: impl Into<Frame>) -> Result<(), FrameError> {
        let (header, payload) = frame.into().encode()?;
        self.queue.push_back(Bytes::copy_from_slice(&header));
        if !payload.is_empty() {
            self.queue.push_back(payload);
        }
        Ok(())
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

    /// Writes what fits without waiting: a last word to a peer that may not be reading.
    pub fn part(&mut self, frame: impl Into<Frame>) {
        if self.queue(frame).is_ok() {
            let _ = self.poll_flush(&mut Context::from_waker(std::task::Waker::noop()));
        }
    }
}
