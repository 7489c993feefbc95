//! Files and trees between host and guest, by the rules of `docker cp`.

use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use berth_model::call::Call;
use berth_model::{Capability, Code, Error, ExitStatus, ProcessEvent, ProcessId, Result, Stream, at};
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
pub(crate) const MAX_COMPLAINT: usize = 4096;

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

/// Leads from the channel to the thread that unpacks. It ends cleanly only if the guest's end has succeeded.
pub(crate) struct Source {
    /// `None` is that clean end.
    pieces: mpsc::Receiver<Option<Bytes>>,
    current: Option<Bytes>,
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match &mut self.current {
                None => return Ok(0),
                Some(piece) if !piece.is_empty() => return piece.reader().read(buffer),
                Some(_) => self.current = self.pieces.blocking_recv().ok_or(io::ErrorKind::UnexpectedEof)?,
            }
        }
    }
}

fn copy_error(error: CopyError) -> Error {
    Error::part(Code::CopyFailed, error)
}

fn bytes_of(path: &Path) -> Vec<u8> {
    path.as_os_str().as_bytes().into()
}

impl Sandbox {
    pub(crate) async fn start_job(&self, job: CopyJob) -> Result<Process> {
        if !matches!(job, CopyJob::Pack { .. } | CopyJob::Unpack { .. }) {
            self.require(Capability::Layers)?;
        }
        self.open_process(&ProcessId::internal(0), Call::Copy(job)).await.map_err(not_resumable)
    }

    /// Runs a job that takes what `produce` writes on a thread.
    async fn feed_job(
        &self,
        job: CopyJob,
        progress: impl Fn(usize),
        produce: impl FnOnce(io::BufWriter<Sink>) -> Result<(), CopyError> + Send + 'static,
    ) -> Result {
        let helper = self.start_job(job).await?;
        let (sender, pieces) = mpsc::channel(PIECES_IN_FLIGHT);
        let pack = blocking::run(move || Ok(produce(io::BufWriter::with_capacity(PIECE, Sink(sender)))));
        // Sending fails only if the helper has ended, and that tells why.
        let (packed, _sent, unpacked) =
            tokio::join!(pack, send(pieces, helper.input(), progress), follow(helper, None, |_| {}));
        match packed? {
            // The guest can say only that the stream was cut short.
            Err(error @ CopyError::File { .. }) => Err(copy_error(error)),
            packed => unpacked.and(packed.map_err(copy_error)),
        }
    }

    /// Runs a job whose output `consume` reads on a thread.
    pub(crate) async fn read_job<T: Send + 'static>(
        &self,
        job: CopyJob,
        progress: impl Fn(usize),
        consume: impl FnOnce(Source) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let helper = self.start_job(job).await?;
        let (sender, pieces) = mpsc::channel(PIECES_IN_FLIGHT);
        let unpack = blocking::run(move || consume(Source { pieces, current: Some(Bytes::new()) }));
        let (unpacked, packed) = tokio::join!(unpack, follow(helper, Some(sender), progress));
        packed.and(unpacked)
    }

    /// `progress` gets the size of each piece that is sent.
    pub async fn copy_in(&self, source: &Path, destination: &Path, progress: impl Fn(usize)) -> Result {
        self.copy_in_as(source, destination, None, progress).await
    }

    pub(crate) async fn copy_in_as(
        &self,
        source: &Path,
        destination: &Path,
        owner: Option<&str>,
        progress: impl Fn(usize),
    ) -> Result {
        source.symlink_metadata().map_err(at(source))?;
        let destination = bytes_of(destination);
        let job = match owner {
            Some(owner) => CopyJob::UnpackAs { destination, owner: owner.into() },
            None => CopyJob::Unpack { destination },
        };
        let source = source.to_owned();
        self.feed_job(job, progress, move |sink| copy::pack(&source, sink)).await
    }

    /// Writes nothing outside `destination`, whatever the guest sends.
    pub async fn copy_out(&self, source: &Path, destination: &Path, progress: impl Fn(usize)) -> Result {
        let destination = destination.to_owned();
        // The guest does not get to choose the name.
        let root = copy::root_name(source).to_owned();
        let unpack = move |stream| copy::unpack(stream, Some(&root), &destination, HOST_MODES).map_err(copy_error);
        self.read_job(CopyJob::Pack { source: bytes_of(source) }, progress, unpack).await
    }

    pub(crate) async fn unpack_archive(
        &self,
        archive: impl Read + Send + 'static,
        folder: &Path,
        owner: Option<&str>,
        progress: impl Fn(usize),
    ) -> Result {
        let job = CopyJob::Extract { destination: bytes_of(folder), owner: owner.map(Into::into) };
        let pass_on = |mut sink: io::BufWriter<Sink>| {
            let copied = berth_image::decompressed(archive).and_then(|mut plain| io::copy(&mut plain, &mut sink));
            match copied.and_then(|_| sink.flush()) {
                Err(source) if source.kind() != io::ErrorKind::BrokenPipe => {
                    Err(CopyError::File { path: "the archive".into(), source })
                }
                sent => Ok(sent?),
            }
        };
        self.feed_job(job, progress, pass_on).await
    }

    pub(crate) async fn pack_archive(
        &self,
        source: &Path,
        mut archive: impl Write + Send + 'static,
        progress: impl Fn(usize),
    ) -> Result {
        let pass_on = move |stream| {
            let copied = io::copy(&mut io::BufReader::with_capacity(PIECE, stream), &mut archive);
            copied.and_then(|_| archive.flush()).map_err(at("the archive"))
        };
        self.read_job(CopyJob::Pack { source: bytes_of(source) }, progress, pass_on).await
    }
}

pub(crate) fn not_resumable(error: Error) -> Error {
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
async fn follow(mut helper: Process, sink: Option<mpsc::Sender<Option<Bytes>>>, progress: impl Fn(usize)) -> Result {
    let mut complaint = Vec::new();
    loop {
        match (helper.next().await.map_err(not_resumable)?, &sink) {
            (ProcessEvent::Output(Stream::Stderr, text), _) if complaint.len() < MAX_COMPLAINT => {
                complaint.extend(text)
            }
            (ProcessEvent::Output(Stream::Stdout, piece), Some(sink)) => {
                progress(piece.len());
                if sink.send(Some(piece)).await.is_err() {
                    return Ok(());
                }
            }
            (ProcessEvent::Exited(status), sink) => {
                verdict(status, &complaint)?;
                if let Some(sink) = sink {
                    // Its reader may have needed no more.
                    drop(sink.send(None).await);
                }
                return Ok(());
            }
            _ => {}
        }
    }
}

pub(crate) fn verdict(status: ExitStatus, complaint: &[u8]) -> Result {
    if status.success() {
        return Ok(());
    }
    let message = match complaint {
        [] => format!("the guest's end of the copy ended with status {}", status.code()),
        text => format!("in the guest: {}", String::from_utf8_lossy(text).trim()),
    };
    Err(Error::new(Code::CopyFailed, message))
}
