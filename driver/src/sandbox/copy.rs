//! Files and trees between host and guest, by the rules of `docker cp`.

use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use berth_protocol::message::CopyJob;
use berth_runtime::copy;
use bytes::{Buf, Bytes};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;

use super::call::Call;
use crate::error::invalid;
use crate::stored::blocking;
use crate::{Error, Process, ProcessEvent, ProcessId, Result, Sandbox, Stream};

/// Nothing that comes out of a guest is setuid, setgid or sticky.
const HOST_MODES: u32 = 0o777;

struct Sink(mpsc::Sender<Bytes>);

impl Write for Sink {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0
            .blocking_send(Bytes::copy_from_slice(data))
            .map(|()| data.len())
            .map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Source(mpsc::Receiver<Bytes>, Bytes);

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.1.is_empty() {
            let Some(data) = self.0.blocking_recv() else { return Ok(0) };
            self.1 = data;
        }
        (&mut self.1).reader().read(buffer)
    }
}

impl Sandbox {
    async fn copy_channel(&self, job: CopyJob) -> Result<Process> {
        Process::open(self.name().clone(), ProcessId::internal(0), self.call(Call::Copy(job)).await?)
            .await
            .map_err(not_resumable)
    }

    /// `progress` gets the size of each piece that is sent.
    pub async fn copy_in(&self, source: &Path, destination: &Path, progress: impl Fn(usize)) -> Result {
        source.symlink_metadata().map_err(crate::error::at(source))?;
        let helper =
            self.copy_channel(CopyJob::Unpack { destination: destination.as_os_str().as_bytes().into() }).await?;
        let (mut input, source, (sender, mut pieces)) = (helper.input(), source.to_owned(), mpsc::channel(4));
        let pack = blocking(move || Ok(copy::pack(&source, io::BufWriter::with_capacity(128 << 10, Sink(sender)))?));
        let send = async move {
            while let Some(piece) = pieces.recv().await {
                input.write_all(&piece).await.ok()?;
                progress(piece.len());
            }
            input.shutdown().await.ok()
        };
        match tokio::join!(pack, send, finish(helper, None, |_| {})) {
            (Err(error @ Error::Copy(copy::CopyError::File { .. })), ..) => Err(error),
            (packed, _, unpacked) => unpacked.and(packed),
        }
    }

    /// Writes nothing outside `destination`, whatever the guest sends.
    pub async fn copy_out(&self, source: &Path, destination: &Path, progress: impl Fn(usize)) -> Result {
        let helper = self.copy_channel(CopyJob::Pack { source: source.as_os_str().as_bytes().into() }).await?;
        let (destination, (sender, pieces)) = (destination.to_owned(), mpsc::channel(4));
        // The guest does not get to choose the name.
        let root = copy::root_name(source).to_owned();
        let unpack =
            blocking(move || Ok(copy::unpack(Source(pieces, Bytes::new()), Some(&root), &destination, HOST_MODES)?));
        let (unpacked, packed) = tokio::join!(unpack, finish(helper, Some(sender), progress));
        packed.and(unpacked)
    }
}

fn not_resumable(error: Error) -> Error {
    match error {
        Error::ChannelLost { sandbox, close, .. } => Error::Disconnected { sandbox, close },
        other => other,
    }
}

/// Follows the guest's end of a copy, until it exits or `sink` takes no more.
async fn finish(mut helper: Process, sink: Option<mpsc::Sender<Bytes>>, progress: impl Fn(usize)) -> Result {
    let mut complaint = Vec::new();
    loop {
        match (helper.next().await.map_err(not_resumable)?, &sink) {
            (ProcessEvent::Output(Stream::Stderr, text), _) if complaint.len() < 4096 => complaint.extend(text),
            (ProcessEvent::Output(Stream::Stdout, piece), Some(sink)) => {
                progress(piece.len());
                if sink.send(piece).await.is_err() {
                    return Ok(());
                }
            }
            (ProcessEvent::Exited(status), _) if status.success() => return Ok(()),
            (ProcessEvent::Exited(status), _) if complaint.is_empty() => {
                return invalid(format!("the guest's end of the copy ended with status {}", status.code()));
            }
            (ProcessEvent::Exited(_), _) => {
                return invalid(format!("in the guest: {}", String::from_utf8_lossy(&complaint).trim()));
            }
            _ => {}
        }
    }
}
