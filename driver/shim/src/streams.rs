//! The FIFOs through which containerd writes a process's input and reads its output.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_client::{Input, PerStream};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tracing::debug;

/// Nothing announces that a pipe has become empty.
const DRAIN_INTERVAL: Duration = Duration::from_millis(10);

/// Each is empty if the stream is not wanted.
#[derive(Debug, Clone)]
pub struct Paths {
    pub stdin: String,
    pub stdout: String,
    pub stderr: String,
    pub terminal: bool,
}

#[derive(Debug)]
pub struct Streams {
    pub input: Option<pipe::Receiver>,
    pub outputs: PerStream<Option<Output>>,
}

#[derive(Debug)]
pub struct Output {
    writer: pipe::Sender,
    /// With it, what is written while containerd restarts waits in the pipe.
    reader: File,
}

fn without_waiting() -> std::fs::OpenOptions {
    File::options().custom_flags(libc::O_NONBLOCK).clone()
}

impl Paths {
    /// Also returns a writer of the input, which does not end while that is held.
    pub async fn open(&self) -> Result<(Streams, Option<File>)> {
        for path in [&self.stdin, &self.stdout, &self.stderr] {
            ensure!(!path.contains("://"), "berth does not honour the log URI {path}; use FIFOs, as the CRI does");
        }
        let outputs =
            PerStream { stdout: Output::open(&self.stdout).await?, stderr: Output::open(&self.stderr).await? };
        if self.stdin.is_empty() {
            return Ok((Streams { input: None, outputs }, None));
        }
        let input = pipe::OpenOptions::new().open_receiver(&self.stdin).context("opening the input")?;
        let writer = without_waiting().write(true).open(&self.stdin).context("holding the input")?;
        Ok((Streams { input: Some(input), outputs }, Some(writer)))
    }
}

impl Output {
    /// It waits for containerd's reader, which could otherwise miss the end of a short process.
    async fn open(path: &str) -> Result<Option<Self>> {
        if path.is_empty() {
            return Ok(None);
        }
        let own = path.to_owned();
        let writer = tokio::task::spawn_blocking(move || File::options().write(true).open(own)).await?;
        let open = || Ok::<_, io::Error>((pipe::Sender::from_file(writer?)?, without_waiting().read(true).open(path)?));
        let (writer, reader) = open().with_context(|| format!("opening {path}"))?;
        Ok(Some(Self { writer, reader }))
    }

    pub async fn write(&mut self, data: &[u8]) -> io::Result<()> {
        self.writer.write_all(data).await
    }

    /// Waits until containerd has read all of it.
    pub async fn drained(&self) -> io::Result<()> {
        loop {
            let mut unread: libc::c_int = 0;
            // SAFETY: the request writes one integer.
            nix::errno::Errno::result(unsafe { libc::ioctl(self.reader.as_raw_fd(), libc::FIONREAD, &mut unread) })?;
            if unread == 0 {
                return Ok(());
            }
            tokio::time::sleep(DRAIN_INTERVAL).await;
        }
    }
}

/// A terminal's input has no end.
pub async fn feed(mut from: pipe::Receiver, mut to: Input, is_terminal: bool) {
    let fed = async {
        tokio::io::copy(&mut from, &mut to).await?;
        if is_terminal { Ok(()) } else { to.shutdown().await }
    };
    if let Err(error) = fed.await {
        debug!(%error, "a process takes no more input");
    }
}
