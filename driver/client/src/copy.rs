//! Files and trees between host and guest, by the rules of `docker cp`.

use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use berth_model::call::Call;
use berth_model::{Code, Error, ExitStatus, ProcessEvent, ProcessId, Result, Stream, at};
use berth_protocol::CopyJob;
use berth_runtime::copy::{self, CopyError};
use bytes::{Buf, Bytes};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;

use crate::blocking;
use crate::input::Input;
use crate::process::Process;
use crate::sandbox::Sandbox;

/// Nothing that comes out of a guest is setuid, setgid or sticky.
const HOST_MODES: u32 = 0o777;
const PIECE: usize = 128 << 10;
const PIECES_IN_FLIGHT: usize = 4;
const MAX_COMPLAINT: usize = 4096;

/// Leads from the thread that packs to the channel.
struct Sink(mpsc::Sender<Bytes>);

impl Write for Sink {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(Bytes::copy_from_slice(data)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Leads from the channel to the thread that unpacks.
struct Source {
    pieces: mpsc::Receiver<Bytes>,
    current: Bytes,
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            let Some(piece) = self.pieces.blocking_recv() else { return Ok(0) };
            self.current = piece;
        }
        (&mut self.current).reader().read(buffer)
    }
}

fn copy_error(error: CopyError) -> Error {
    Error::part(Code::CopyFailed, error)
}

impl Sandbox {
    async fn start_helper(&self, job: CopyJob) -> Result<Process> {
        self.open_process(&ProcessId::internal(0), Call::Copy(job)).await.map_err(not_resumable)
    }

    /// `progress` gets the size of each piece that is sent.
    pub async fn copy_in(&self, source: &Path, destination: &Path, progress: impl Fn(usize)) -> Result {
        source.symlink_metadata().map_err(at(source))?;
        let helper =
            self.start_helper(CopyJob::Unpack { destination: destination.as_os_str().as_bytes().into() }).await?;
        let (sender, pieces) = mpsc::channel(PIECES_IN_FLIGHT);
        let source = source.to_owned();
        let pack = blocking::run(move || Ok(copy::pack(&source, io::BufWriter::with_capacity(PIECE, Sink(sender)))));
        // Sending fails only if the helper has ended, and that tells why.
        let (packed, _sent, unpacked) =
            tokio::join!(pack, send(pieces, helper.input(), progress), follow(helper, None, |_| {}));
        match packed? {
            // The guest can say only that the stream was cut short.
            Err(error @ CopyError::File { .. }) => Err(copy_error(error)),
            packed => unpacked.and(packed.map_err(copy_error)),
        }
    }

    /// Writes nothing outside `destination`, whatever the guest sends.
    pub async fn copy_out(&self, source: &Path, destination: &Path, progress: impl Fn(usize)) -> Result {
        let helper = self.start_helper(CopyJob::Pack { source: source.as_os_str().as_bytes().into() }).await?;
        let (sender, pieces) = mpsc::channel(PIECES_IN_FLIGHT);
        let destination = destination.to_owned();
        // The guest does not get to choose the name.
        let root = copy::root_name(source).to_owned();
        let stream = Source { pieces, current: Bytes::new() };
        let unpack =
            blocking::run(move || copy::unpack(stream, Some(&root), &destination, HOST_MODES).map_err(copy_error));
        let (unpacked, packed) = tokio::join!(unpack, follow(helper, Some(sender), progress));
        packed.and(unpacked)
    }
}

fn not_resumable(error: Error) -> Error {
    match error {
        Error::ChannelLost { sandbox, close, .. } => Error::Disconnected { sandbox, close },
        other => other,
    }
}

async fn send(mut pieces: mpsc::Receiver<Bytes>, mut input: Input, progress: impl Fn(usize)) -> io::Result<()> {
    while let Some(piece) = pieces.recv().await {
        input.write_all(&piece).await?;
        progress(piece.len());
    }
    input.shutdown().await
}

/// Follows the guest's end of a copy, until it exits or `sink` takes no more.
async fn follow(mut helper: Process, sink: Option<mpsc::Sender<Bytes>>, progress: impl Fn(usize)) -> Result {
    let mut complaint = Vec::new();
    loop {
        match (helper.next().await.map_err(not_resumable)?, &sink) {
            (ProcessEvent::Output(Stream::Stderr, text), _) if complaint.len() < MAX_COMPLAINT => {
                complaint.extend(text)
            }
            (ProcessEvent::Output(Stream::Stdout, piece), Some(sink)) => {
                progress(piece.len());
                if sink.send(piece).await.is_err() {
                    return Ok(());
                }
            }
            (ProcessEvent::Exited(status), _) => return verdict(status, &complaint),
            _ => {}
        }
    }
}

fn verdict(status: ExitStatus, complaint: &[u8]) -> Result {
    if status.success() {
        return Ok(());
    }
    let message = match complaint {
        [] => format!("the guest's end of the copy ended with status {}", status.code()),
        text => format!("in the guest: {}", String::from_utf8_lossy(text).trim()),
    };
    Err(Error::new(Code::CopyFailed, message))
}
