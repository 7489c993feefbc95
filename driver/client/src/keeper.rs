//! A sandbox's keeper as a process, which can be found and ended whatever its version or its state.

use std::time::Duration;

use berth_model::Result;
use berth_model::call::KeeperSignal;
use berth_runtime::pidfd::Pidfd;
use berth_store::SandboxFolder;
use nix::sys::signal::Signal;

use crate::blocking;

/// How long a keeper that was told to end at once may take.
const END_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Keeper(Pidfd);

impl Keeper {
    pub fn find(folder: &SandboxFolder) -> Result<Option<Self>> {
        let Some(pid) = folder.keeper_pid()? else { return Ok(None) };
        let process = Pidfd::open(pid);
        // Only if it still holds the lock is that number still the keeper's.
        if folder.keeper_pid()? == Some(pid) { Ok(Some(Self(process?))) } else { Ok(None) }
    }

    /// Lets a keeper go on that someone has stopped.
    pub fn wake(&self) -> Result {
        Ok(self.0.signal(Signal::SIGCONT)?)
    }

    pub fn signal(&self, signal: KeeperSignal) -> Result {
        self.0.signal(signal.into())?;
        self.wake()
    }

    pub async fn ended(&self) -> Result {
        Ok(self.0.ended().await?)
    }

    pub async fn kill(&self) -> Result {
        self.0.signal(Signal::SIGKILL)?;
        self.ended().await
    }
}

/// Ends any keeper with `signal`, by force if need be, and waits until no process has the disk.
pub async fn end_now(folder: &SandboxFolder, signal: KeeperSignal) -> Result {
    if let Some(keeper) = Keeper::find(folder)? {
        keeper.signal(signal)?;
        match tokio::time::timeout(END_TIMEOUT, keeper.ended()).await {
            Ok(ended) => ended?,
            Err(_) => keeper.kill().await?,
        }
    }
    blocking::acquire(folder, SandboxFolder::disk_released).await
}
