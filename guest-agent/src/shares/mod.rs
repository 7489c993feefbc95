//! Mounts the device with the host's shares, and keeps the guest's kernel in step with them.

mod replay;
mod waiters;

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use berth_protocol::shares::{BARRIER, CHANGES, TAG, WAITERS};
use berth_runtime::supervisor::Supervisor;
use nix::mount::{MntFlags, MsFlags, umount2};
use nix::sys::stat::{major, minor};

use tokio::sync::oneshot;
use tracing::warn;

use crate::files::path_of;
use crate::root::mount_at;

/// The whole device is here until each share is in its place. After that only the agent can reach its root.
const STAGE: &str = "/dev/shares";
const FLAGS: MsFlags = MsFlags::MS_NODEV.union(MsFlags::MS_NOSUID);
const READ_AHEAD_KIB: &str = "1024";
const LONGEST_CATCH_UP: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Barrier(Arc<File>);

impl Barrier {
    /// Waits until the guest has seen every change that the host has made so far.
    pub async fn catch_up(&self) {
        let barrier = self.clone();
        let waiting = tokio::task::spawn_blocking(move || barrier.wait());
        match tokio::time::timeout(LONGEST_CATCH_UP, waiting).await {
            Ok(Ok(Ok(()))) => {}
            Ok(Ok(Err(error))) => warn!(%error, "cannot wait for the host's changes to the shares"),
            Ok(Err(error)) => warn!(%error, "cannot wait for the host's changes to the shares"),
            Err(_) => warn!("a process starts before the guest has seen all of the host's changes to the shares"),
        }
    }

    fn wait(&self) -> io::Result<()> {
        (&*self.0).read(&mut [0]).map(drop)
    }
}

/// The device's root, from which each share is bound to its place.
pub struct Stage {
    root: File,
    barrier: Barrier,
}

impl Stage {
    pub fn mount(supervisor: &Supervisor) -> Result<Self> {
        mount_at(STAGE, "virtiofs", TAG, FLAGS, "")?;
        let root = File::open(STAGE)?;
        let device = root.metadata()?.dev();
        fs::write(format!("/sys/class/bdi/{}:{}/read_ahead_kb", major(device), minor(device)), READ_AHEAD_KIB)?;

        let open = |name| File::options().read(true).write(true).open(Path::new(STAGE).join(name));
        let (barrier, changes, waiting) = (Barrier(Arc::new(open(BARRIER)?)), open(CHANGES)?, open(WAITERS)?);
        let replay_root = root.try_clone()?;
        supervise_thread(supervisor, "share replay", move || replay::run(&replay_root, &changes))?;
        supervise_thread(supervisor, "lock waiters", move || waiters::run(&waiting))?;
        Ok(Self { root, barrier })
    }

    /// It leads through a descriptor, because a share may be mounted over the stage.
    pub fn path(&self, tag: &str) -> String {
        path_of(self.root.as_raw_fd()).join(tag).display().to_string()
    }

    /// Comes before a mount, because replaying the creation of a folder would unmount what is on it.
    pub fn settle(&self) -> io::Result<()> {
        self.barrier.wait()
    }

    pub fn finish(self) -> Result<Barrier> {
        umount2(&path_of(self.root.as_raw_fd()), MntFlags::MNT_DETACH)?;
        if let Err(error) = fs::remove_dir(STAGE) {
            warn!(%error, "cannot remove {STAGE}");
        }
        Ok(self.barrier)
    }
}

/// Runs `work` on a thread. Its end is a failure of the agent.
fn supervise_thread(
    supervisor: &Supervisor,
    name: &'static str,
    work: impl FnOnce() -> io::Result<std::convert::Infallible> + Send + 'static,
) -> io::Result<()> {
    let (sender, ended) = oneshot::channel();
    std::thread::Builder::new().name(name.into()).spawn(move || {
        let Err(error) = work();
        // If nobody listens, the agent is ending anyway.
        let _ = sender.send(error);
    })?;
    supervisor.watch(name, async move { ended.await.unwrap_or_else(|_| io::Error::other("it panicked")) });
    Ok(())
}
