//! A client's channel to one process.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use berth_model::{
    Code, Error, ExitStatus, Name, Offsets, OnDisconnect, Position, ProcessEvent, ProcessId, ProcessSpec, Refusal,
    Result, View,
};
use berth_protocol::{Attached, Frame, MAX_DATA, Message, PerStream, Progress};
use berth_runtime::link::{FrameReader, Link};
use nix::sys::socket::{Shutdown, shutdown};
use parking_lot::Mutex;
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio::task::JoinHandle;
use tracing::debug;

use crate::connection::unexpected;
use crate::input::{Input, Remote, Shared};

/// A command to run in a sandbox.
#[derive(Debug, Clone, Default)]
pub struct Exec {
    /// Random if unset.
    pub id: Option<ProcessId>,
    pub spec: ProcessSpec,
    pub on_disconnect: OnDisconnect,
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
pub struct Streams<E = Error> {
    pub stdin: Input,
    pub stdout: DuplexStream,
    pub stderr: DuplexStream,
    pub exit: JoinHandle<Result<ExitStatus, E>>,
}

fn no_exit_follows() -> Error {
    Refusal::new(Code::InvalidArgument, "this channel does not wait for the exit").into()
}

/// Where a client goes on whose request got no answer.
fn offsets_of(asked: View) -> Offsets {
    match asked {
        View::Follow { from: Position::At { stdout, stderr }, .. } => Offsets { stdout, stderr: stderr.unwrap_or(0) },
        _ => Offsets::default(),
    }
}

impl Process {
    /// Awaits the answer to a request that has been sent on `link`.
    pub(crate) async fn open(sandbox: Name, id: ProcessId, asked: View, mut link: Link) -> Result<Self> {
        match link.next().await {
            Ok(Frame::Message(Message::Attached(attached))) => {
                let shared = Shared::new(Progress::new(&attached), link.writer);
                Ok(Self { sandbox, id, attached, reader: link.reader, shared })
            }
            Ok(Frame::Message(Message::Refused(refusal))) => Err(refusal.into()),
            other => Err(Error::ChannelLost { sandbox, id, offsets: offsets_of(asked), close: unexpected(other) }),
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
        Input::new(self.shared.clone())
    }

    pub fn remote(&self) -> Remote {
        Remote(self.shared.clone())
    }

    pub(crate) fn send(&self, message: Message) {
        self.shared.lock().send_out_of_turn(message);
    }

    pub(crate) fn is_input_closed(&self) -> bool {
        self.shared.lock().progress.is_input_closed()
    }

    /// The next event. It may be cancelled without losing one.
    pub async fn next(&mut self) -> Result<ProcessEvent> {
        loop {
            let frame = self.reader.next().await;
            let mut shared = self.shared.lock();
            let received = match frame {
                Ok(Frame::Message(Message::Refused(refusal))) => return Err(refusal.into()),
                Ok(frame) => shared.progress.receive(frame),
                failed => Err(unexpected(failed)),
            };
            match received {
                // Credit, or the end of input.
                Ok(None) => shared.wake_writer(),
                Ok(Some(exit @ ProcessEvent::Exited(_))) => {
                    shared.end();
                    return Ok(exit);
                }
                Ok(Some(event)) => return Ok(event),
                Err(close) => {
                    shared.end();
                    let offsets = shared.progress.offsets();
                    return Err(Error::ChannelLost {
                        sandbox: self.sandbox.clone(),
                        id: self.id.clone(),
                        offsets,
                        close,
                    });
                }
            }
        }
    }

    /// Discards the output.
    pub async fn wait(mut self) -> Result<ExitStatus> {
        loop {
            match self.next().await? {
                ProcessEvent::Exited(status) => return Ok(status),
                ProcessEvent::CaughtUp => return Err(no_exit_follows()),
                ProcessEvent::Output(..) | ProcessEvent::OutputEnd(_) => {}
            }
        }
    }

    /// With [`View::Kept`], of a process that runs on, the status has neither a code nor a signal.
    pub async fn output(mut self) -> Result<Output> {
        let mut all = PerStream::<Vec<u8>>::default();
        let status = loop {
            match self.next().await? {
                ProcessEvent::Output(stream, data) => all[stream].extend_from_slice(&data),
                ProcessEvent::OutputEnd(_) => {}
                ProcessEvent::Exited(status) => break status,
                ProcessEvent::CaughtUp => break ExitStatus::default(),
            }
        };
        Ok(Output { status, stdout: all.stdout, stderr: all.stderr })
    }

    pub fn into_streams<E: From<Error> + Send + 'static>(self) -> Streams<E> {
        let (stdout, stdout_sink) = tokio::io::duplex(MAX_DATA);
        let (stderr, stderr_sink) = tokio::io::duplex(MAX_DATA);
        let stdin = self.input();
        let sinks = PerStream { stdout: stdout_sink, stderr: stderr_sink };
        let exit = tokio::spawn(async move { self.copy_to(sinks).await.map_err(E::from) });
        Streams { stdin, stdout, stderr, exit }
    }

    async fn copy_to(mut self, mut sinks: PerStream<DuplexStream>) -> Result<ExitStatus> {
        loop {
            let written = match self.next().await? {
                ProcessEvent::Output(stream, data) => sinks[stream].write_all(&data).await,
                ProcessEvent::OutputEnd(stream) => sinks[stream].shutdown().await,
                ProcessEvent::Exited(status) => return Ok(status),
                ProcessEvent::CaughtUp => return Err(no_exit_follows()),
            };
            if written.is_err() {
                debug!("discarded output whose reader has been dropped");
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // An `Input` or a `Remote` that outlives it must not keep the channel open. A tether on the socket may.
        if Arc::strong_count(&self.shared) > 1
            && let Err(error) = shutdown(self.reader.socket().as_fd().as_raw_fd(), Shutdown::Both)
        {
            debug!(%error, "the channel had ended already");
        }
        self.shared.lock().end();
    }
}
