//! Frames over a socket. Both halves may be cancelled at any await without tearing a frame.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use berth_protocol::{Close, CloseReason, Frame, FrameError, HEADER_LEN, MAX_DATA, OLDEST_VERSION, Side, Stream};
use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWrite, Interest};
use tracing::{debug, warn};

use crate::fd::Fd;
use crate::splice::{Passing, Tail, WORTH_A_PIPE};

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
            reader: FrameReader { socket: socket.clone(), buffer: BytesMut::new(), tail: None },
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
    /// What follows the buffer, of a frame that is not yet whole.
    tail: Option<Tail>,
}

impl FrameReader {
    pub async fn next(&mut self) -> Result<Frame, LinkError> {
        if let Some(tail) = self.tail.take() {
            self.buffer.extend_from_slice(&tail.into_bytes()?);
        }
        loop {
            if let Some(frame) = self.buffered()? {
                return Ok(frame);
            }
            self.read().await?;
        }
    }

    /// As [`FrameReader::next`], for a caller that does not look at data.
    pub async fn next_passing(&mut self) -> Result<Passing, LinkError> {
        while self.buffer.len() < HEADER_LEN {
            self.read().await?;
        }
        let missing = Frame::missing(&self.buffer)?;
        if self.tail.is_none() && missing >= WORTH_A_PIPE && Frame::starts_with_data(&self.buffer) {
            self.tail = Tail::new();
        }
        while let Some(tail) = &mut self.tail {
            let wanted = missing - tail.len();
            if wanted == 0 {
                let frame = Frame::decode_start(self.buffer.split().freeze())?;
                return Ok(Passing { frame, tail: self.tail.take() });
            }
            let fill = |socket: &_| match tail.fill(socket, wanted) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && tail.is_full()? => Ok(0),
                filled => filled,
            };
            // Copying goes on past a full pipe, and tells of an end.
            if self.socket.when(Interest::READABLE, fill).await? == 0 {
                break;
            }
        }
        self.next().await.map(Passing::from)
    }

    async fn read(&mut self) -> Result<(), LinkError> {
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
        Ok(())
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
enum Part {
    Bytes(Bytes),
    Tail(Tail),
}

impl Part {
    fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Tail(tail) => tail.len(),
        }
    }

    fn slice(&self) -> Option<IoSlice<'_>> {
        match self {
            Self::Bytes(bytes) => Some(IoSlice::new(bytes)),
            Self::Tail(_) => None,
        }
    }
}

#[derive(Debug)]
pub struct FrameWriter {
    socket: Fd,
    queue: VecDeque<Part>,
    version: u16,
}

impl FrameWriter {
    /// Messages are written in the oldest version of the protocol until the peers have agreed on a later one.
    pub fn set_version(&mut self, version: u16) {
        self.version = version;
    }

    /// Adds a frame to those that the next flush writes together.
    pub fn queue(&mut self, frame: impl Into<Frame>) -> Result<(), FrameError> {
        self.queue_passing(frame.into().into())
    }

    pub fn queue_passing(&mut self, Passing { frame, tail }: Passing) -> Result<(), FrameError> {
        let frame = match frame {
            Frame::Message(message) => Frame::Message(message.for_version(self.version)),
            other => other,
        };
        let (header, payload) = frame.encode_start(tail.as_ref().map_or(0, Tail::len))?;
        self.queue.push_back(Part::Bytes(Bytes::copy_from_slice(&header)));
        if !payload.is_empty() {
            self.queue.push_back(Part::Bytes(payload));
        }
        self.queue.extend(tail.map(Part::Tail));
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
        self.queue.iter().map(Part::len).sum()
    }

    pub async fn send(&mut self, frame: impl Into<Frame>) -> Result<(), LinkError> {
        self.queue(frame)?;
        Ok(self.flush().await?)
    }

    pub async fn pass(&mut self, passing: Passing) -> Result<(), LinkError> {
        self.queue_passing(passing)?;
        Ok(self.flush().await?)
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        std::future::poll_fn(|context| self.poll_flush(context)).await
    }

    pub fn poll_flush(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let Some(first) = self.queue.front_mut() {
            if let Part::Tail(tail) = first {
                ready!(tail.poll_drain(context, &self.socket))?;
                self.queue.pop_front();
                continue;
            }
            let slices: Vec<_> = self.queue.iter().take(64).map_while(Part::slice).collect();
            let mut written = ready!(Pin::new(&mut self.socket).poll_write_vectored(context, &slices))?;
            while let Some(Part::Bytes(part)) = self.queue.front_mut().filter(|_| written > 0) {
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
