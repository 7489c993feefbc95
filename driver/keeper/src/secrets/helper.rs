//! The helper's process, and the jobs that it is given.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use berth_model::call::KEEPER_COMMAND;
use berth_runtime::fd::Fd;
use berth_runtime::link::Link;
use berth_secrets::{Config, Job};
use berth_vmm::control;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use tokio::io::Interest;
use tracing::{info, warn};

const MAX_LAST_WORDS: u64 = 512;

/// Dropping it ends the process.
pub struct Helper {
    process: Child,
    jobs: Fd,
}

impl Helper {
    pub fn start() -> io::Result<Self> {
        let (jobs, far) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        let jobs = Fd::new(jobs)?;
        // That is this build, even after an upgrade.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("berth").args([KEEPER_COMMAND, berth_secrets::ARGUMENT]).env_clear().current_dir("/");
        let process = command.stdin(far).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        info!(pid = process.id(), "started the helper for secrets");
        Ok(Self { process, jobs })
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.process.try_wait(), Ok(None))
    }

    /// Returns the job's link.
    pub async fn begin(&self, job: Job, sockets: &[BorrowedFd<'_>]) -> io::Result<Link> {
        let (near, far) = UnixStream::pair()?;
        let all = [&[far.as_fd()], sockets].concat();
        self.jobs.when(Interest::WRITABLE, |jobs| control::send(jobs, &job, &all)).await?;
        Ok(Link::new(Fd::new(near)?))
    }

    pub async fn configure(&mut self, config: &Config) -> io::Result<()> {
        let ask = async {
            let mut link = self.begin(Job::Configure, &[]).await?;
            berth_secrets::send(&mut link.writer, config).await?;
            berth_secrets::receive::<Result<(), String>>(&mut link.reader).await
        };
        match ask.await {
            Ok(Some(answer)) => answer.map_err(io::Error::other),
            Ok(None) => Err(io::Error::other(format!("it has ended ({})", self.last_words()?))),
            Err(error) => Err(io::Error::other(format!("{error} ({})", self.last_words()?))),
        }
    }

    fn last_words(&mut self) -> io::Result<String> {
        self.process.kill()?;
        let mut words = String::new();
        if let Some(stderr) = self.process.stderr.take() {
            stderr.take(MAX_LAST_WORDS).read_to_string(&mut words)?;
        }
        Ok(words.trim().into())
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        if let Err(error) = self.process.kill().and_then(|()| self.process.wait()) {
            warn!(%error, "cannot end the helper for secrets");
        }
    }
}
