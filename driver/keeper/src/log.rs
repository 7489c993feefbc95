//! The log of the keeper and of its machine's processes, which `berth logs --keeper` shows.
//!
//! Those processes are forks of the keeper, and so have its subscriber. They can open no file, so their lines take a
//! pipe to the keeper. A line that finds the disk or the pipe full is dropped: there is nowhere else to say so.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use berth_model::{LogLevel, Result};
use berth_runtime::fd::Fd;
use berth_store::{RotatingFile, SandboxFolder};
use nix::fcntl::OFlag;
use parking_lot::Mutex;
use tokio::io::Interest;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Each of the log's two files.
const FILE_LIMIT: u64 = 1 << 20;

#[derive(Debug)]
pub struct Log {
    keeper_pid: u32,
    file: Mutex<RotatingFile>,
    pipe_in: OwnedFd,
    pipe_out: OwnedFd,
}

impl Write for &Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // In a fork the file's descriptor is closed, and its number may be another's.
        if std::process::id() == self.keeper_pid {
            self.file.lock().append(line).map_err(io::Error::other)?;
            Ok(line.len())
        } else {
            Ok(nix::unistd::write(&self.pipe_in, line)?)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Log {
    /// Makes it the log of this process for good.
    pub fn start(folder: &SandboxFolder, level: LogLevel) -> Result<&'static Self> {
        let file = Mutex::new(RotatingFile::open(folder.keeper_log(), FILE_LIMIT)?);
        let (pipe_out, pipe_in) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        let log: &Self = Box::leak(Box::new(Self { keeper_pid: std::process::id(), file, pipe_in, pipe_out }));
        // Only berth's own lines, because a library's may show what a guest has sent.
        let ours = Targets::new().with_target("berth", filter(level));
        let lines = tracing_subscriber::fmt::layer().with_writer(move || log).log_internal_errors(false);
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(ours).with(lines))
            .map_err(io::Error::other)?;
        std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
        Ok(log)
    }

    /// What a part of the machine must keep open.
    pub fn pipe(&'static self) -> BorrowedFd<'static> {
        self.pipe_in.as_fd()
    }

    /// Stores the parts' lines as they come.
    pub async fn collect(&self) -> io::Error {
        let pipe = match self.pipe_out.try_clone().and_then(Fd::from_nonblocking) {
            Ok(pipe) => pipe,
            Err(error) => return error,
        };
        loop {
            if let Err(error) = pipe.when(Interest::READABLE, |_| self.collect_once()).await {
                return error;
            }
        }
    }

    /// Stores what the parts wrote before they ended.
    pub fn collect_rest(&self) {
        while self.collect_once().is_ok() {}
    }

    fn collect_once(&self) -> io::Result<()> {
        // Each line was written at once, and so a read that empties the pipe cuts none.
        let mut lines = vec![0; 64 << 10];
        let len = nix::unistd::read(&self.pipe_out, &mut lines)?;
        drop(self.file.lock().append(&lines[..len]));
        Ok(())
    }
}

fn filter(level: LogLevel) -> LevelFilter {
    match level {
        LogLevel::Off => LevelFilter::OFF,
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
        _ => LevelFilter::TRACE,
    }
}
