//! A client's channel to one process.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use berth_protocol::frame::Frame;
use berth_protocol::message::{Attached, Message, PerStream};
use berth_protocol::progress::Progress;
use berth_runtime::link::{FrameReader, FrameWriter, Link};
use bytes::Bytes;
use nix::sys::socket::{Shutdown, shutdown};
use parking_lot::Mutex;
use tokio::io::{AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::task::JoinHandle;

use super::call::unexpected;
use crate::{
    Close, CloseReason, Error, ExitStatus, Name, Offsets, OnDisconnect, ProcessEvent, ProcessId, ProcessSpec, Refusal,
    Result, Side, Stream, WindowSize,
};

/// A command to run in a sandbox.
#[derive(Debug, Clone, Default)]
pub struct Exec {
    /// Random if unset.
    pub id: Option<ProcessId>,
    pub spec: ProcessSpec,
    pub on_disconnect: OnDisconnect,
}

impl Exec {
    pub fn new(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            spec: ProcessSpec { argv: argv.into_iter().map(Into::into).collect(), ..ProcessSpec::default() },
            ..Self::default()
        }
    }

    pub fn id(self, id: ProcessId) -> Self {
        Self { id: Some(id), ..self }
    }

    /// Gives the process a standard input that clients can write.
    pub fn stdin(mut self) -> Self {
        self.spec.stdin = true;
        self
    }

    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.spec.timeout = Some(timeout);
        self
    }
}

#[derive(Debug)]
struct Shared {
    progress: Progress,
    writer: FrameWriter,
    /// Nothing more will arrive, so no more credit will.
    over: bool,
    /// Whoever writes input, while that waits for credit or for the socket.
    waiting: Option<Waker>,
}

impl Shared {
    fn poll_flush(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = self.writer.poll_flush(context);
        if flushed.is_pending() {
            self.waiting = Some(context.waker().clone());
        }
        flushed
    }

    /// Writing takes over the socket's one waker, so a waiting writer has to ask again.
    fn interject(&mut self, frame: impl Into<Frame>) {
        self.writer.part(frame);
        self.waiting.take().into_iter().for_each(Waker::wake);
    }
}

/// Dropping it is a lost channel: the process runs on, unless it was spawned with [`OnDisconnect::Kill`].
#[derive(Debug)]
pub struct Process {
    sandbox: Name,
    id: ProcessId,
    attached: Attached,
    reader: FrameReader,
    shared: Arc<Mutex<Shared>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

/// A process's streams as tokio I/O. A reader that is dropped has its stream discarded; one that is kept and not
/// read slows the process. The readers end when the channel does, and `exit` says whether that was the process's end.
#[derive(Debug)]
pub struct Streams {
    pub stdin: Input,
    pub stdout: DuplexStream,
    pub stderr: DuplexStream,
    pub exit: JoinHandle<Result<ExitStatus>>,
}

impl Process {
    /// Awaits the answer to a request that has been sent on `link`.
    pub(crate) async fn open(sandbox: Name, id: ProcessId, mut link: Link) -> Result<Self> {
        match link.next().await {
            Ok(Frame::Message(Message::Attached(attached))) => {
                let shared =
                    Shared { progress: Progress::new(&attached), writer: link.writer, over: false, waiting: None };
                Ok(Self { sandbox, id, attached, reader: link.reader, shared: Arc::new(Mutex::new(shared)) })
            }
            Ok(Frame::Message(Message::Refused(refusal))) => Err(refusal.into()),
            other => Err(Error::ChannelLost { sandbox, id, offsets: Offsets::default(), close: unexpected(other) }),
        }
    }

    pub fn id(&self) -> &ProcessId {
        &self.id
    }

    /// Its number in the guest.
    pub fn pid(&self) -> u32 {
        self.attached.pid
    }

    pub fn has_terminal(&self) -> bool {
        self.attached.terminal
    }

    /// How many bytes of input earlier clients had given it when this channel opened.
    pub fn input_offset(&self) -> u64 {
        self.attached.input_offset
    }

    /// Where to attach again to miss and repeat nothing.
    pub fn offsets(&self) -> Offsets {
        self.shared.lock().progress.offsets()
    }

    /// Writes make progress only while [`Process::next`] is being called, because that is how credit arrives.
    pub fn input(&self) -> Input {
        Input { shared: self.shared.clone(), ended: false }
    }

    pub fn remote(&self) -> Remote {
        Remote(self.shared.clone())
    }

    /// The next event. It may be cancelled without losing one.
    pub async fn next(&mut self) -> Result<ProcessEvent> {
        loop {
            let frame = self.reader.next().await;
            let mut shared = self.shared.lock();
            let is_output = matches!(frame, Ok(Frame::Output(..)));
            let event = match frame {
                Ok(Frame::Message(Message::Refused(refusal))) => return Err(refusal.into()),
                Ok(frame) => shared.progress.receive(frame),
                failed => Err(unexpected(failed)),
            };
            shared.over |= matches!(event, Err(_) | Ok(Some(ProcessEvent::Exited(_))));
            shared.waiting.take_if(|_| !is_output).into_iter().for_each(Waker::wake);
            let lost = |close| Error::ChannelLost {
                sandbox: self.sandbox.clone(),
                id: self.id.clone(),
                offsets: shared.progress.offsets(),
                close,
            };
            if let Some(event) = event.map_err(lost)? {
                return Ok(event);
            }
        }
    }

    async fn finish(mut self, mut on_event: impl AsyncFnMut(ProcessEvent)) -> Result<ExitStatus> {
        loop {
            match self.next().await? {
                ProcessEvent::Exited(status) => return Ok(status),
                ProcessEvent::CaughtUp => return Err(Refusal::other("this channel does not wait for the exit").into()),
                event => on_event(event).await,
            }
        }
    }

    /// Discards the output.
    pub async fn wait(self) -> Result<ExitStatus> {
        self.finish(async |_| {}).await
    }

    pub async fn output(mut self) -> Result<Output> {
        let mut all = PerStream::<Vec<u8>>::default();
        loop {
            match self.next().await? {
                ProcessEvent::Output(stream, data) => all[stream].extend_from_slice(&data),
                ProcessEvent::Exited(status) => return Ok(Output { status, stdout: all.stdout, stderr: all.stderr }),
                _ => {}
            }
        }
    }

    pub fn into_streams(self) -> Streams {
        let ((stdout, out), (stderr, err)) = (tokio::io::duplex(256 << 10), tokio::io::duplex(256 << 10));
        let (stdin, mut sinks) = (self.input(), PerStream { stdout: out, stderr: err });
        let exit = tokio::spawn(self.finish(async move |event| match event {
            ProcessEvent::Output(stream, data) => _ = sinks[stream].write_all(&data).await,
            ProcessEvent::OutputEnd(stream) => _ = sinks[stream].shutdown().await,
            _ => {}
        }));
        Streams { stdin, stdout, stderr, exit }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // An `Input` or a `Remote` that outlives it must not keep the channel open. A tether on the socket may.
        if Arc::strong_count(&self.shared) > 1 {
            let _ = shutdown(self.reader.socket().as_fd().as_raw_fd(), Shutdown::Both);
        }
        let mut shared = self.shared.lock();
        shared.over = true;
        shared.waiting.take().into_iter().for_each(Waker::wake);
    }
}

/// Acts on a process's channel from any thread, without waiting behind its streams.
#[derive(Debug, Clone)]
pub struct Remote(Arc<Mutex<Shared>>);

impl Remote {
    pub fn resize(&self, size: WindowSize) {
        self.0.lock().interject(Message::Resize(size));
    }

    /// Makes the process's next write to `stream` fail.
    pub fn close_output(&self, stream: Stream) {
        self.0.lock().interject(Message::CloseOutput(stream));
    }

    /// Leaves on purpose, so the process runs on whatever [`OnDisconnect`] says.
    pub fn detach(&self) {
        self.0.lock().interject(Close::new(CloseReason::Detached, Side::Client));
    }
}

/// A process's standard input. Only `shutdown` ends it; dropping this does not.
#[derive(Debug)]
pub struct Input {
    shared: Arc<Mutex<Shared>>,
    ended: bool,
}

impl AsyncWrite for Input {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let mut shared = self.shared.lock();
        ready!(shared.poll_flush(context))?;
        match shared.progress.spend(data.len()).filter(|_| !shared.over && !self.ended) {
            None => Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())),
            Some(0) if !data.is_empty() => {
                shared.waiting = Some(context.waker().clone());
                Poll::Pending
            }
            Some(count) => {
                shared.writer.part(Frame::Input(Bytes::copy_from_slice(&data[..count])));
                Poll::Ready(Ok(count))
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.shared.lock().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !std::mem::replace(&mut self.ended, true) {
            self.shared.lock().writer.part(Message::InputEnd);
        }
        self.poll_flush(context)
    }
}
