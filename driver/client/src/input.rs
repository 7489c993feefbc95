//! The writing half of a channel to a process, which other tasks and threads may hold.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use berth_model::{Close, CloseReason, Side, Stream, WindowSize};
use berth_protocol::{Frame, Message, Progress};
use berth_runtime::link::FrameWriter;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::io::AsyncWrite;

/// What the reading half and the writers share.
#[derive(Debug)]
pub(crate) struct Shared {
    pub progress: Progress,
    writer: FrameWriter,
    /// Nothing more will arrive, so no more credit will.
    over: bool,
    /// Whoever writes input, while that waits for credit or for the socket.
    waiting: Option<Waker>,
}

impl Shared {
    pub fn new(progress: Progress, writer: FrameWriter) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self { progress, writer, over: false, waiting: None }))
    }

    pub fn wake_writer(&mut self) {
        if let Some(writer) = self.waiting.take() {
            writer.wake();
        }
    }

    pub fn end(&mut self) {
        self.over = true;
        self.wake_writer();
    }

    fn poll_flush(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = self.writer.poll_flush(context);
        if flushed.is_pending() {
            self.waiting = Some(context.waker().clone());
        }
        flushed
    }

    /// Writing takes over the socket's one waker, so a waiting writer has to ask again.
    pub fn send_out_of_turn(&mut self, frame: impl Into<Frame>) {
        self.writer.send_now(frame);
        self.wake_writer();
    }
}

/// Acts on a process's channel from any thread, without waiting behind its streams.
#[derive(Debug, Clone)]
pub struct Remote(pub(crate) Arc<Mutex<Shared>>);

impl Remote {
    pub fn resize(&self, size: WindowSize) {
        self.0.lock().send_out_of_turn(Message::Resize(size));
    }

    /// Makes the process's next write to `stream` fail.
    pub fn close_output(&self, stream: Stream) {
        self.0.lock().send_out_of_turn(Message::CloseOutput(stream));
    }

    /// Leaves on purpose, so the process runs on whatever its `OnDisconnect` says.
    pub fn detach(&self) {
        self.0.lock().send_out_of_turn(Close::new(CloseReason::Detached, Side::Client));
    }
}

/// A process's standard input. Only `shutdown` ends it; dropping this does not.
#[derive(Debug)]
pub struct Input {
    shared: Arc<Mutex<Shared>>,
    ended: bool,
}

impl Input {
    pub(crate) fn new(shared: Arc<Mutex<Shared>>) -> Self {
        Self { shared, ended: false }
    }
}

impl AsyncWrite for Input {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let mut shared = self.shared.lock();
        ready!(shared.poll_flush(context))?;
        let allowed = if shared.over || self.ended { None } else { shared.progress.spend(data.len()) };
        match allowed {
            None => Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())),
            Some(0) if !data.is_empty() => {
                shared.waiting = Some(context.waker().clone());
                Poll::Pending
            }
            Some(count) => {
                shared.writer.send_now(Frame::Input(Bytes::copy_from_slice(&data[..count])));
                Poll::Ready(Ok(count))
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.shared.lock().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.ended {
            self.ended = true;
            self.shared.lock().writer.send_now(Message::InputEnd);
        }
        self.poll_flush(context)
    }
}
