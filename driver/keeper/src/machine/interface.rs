//! What the keeper's tasks need of a machine, whichever engine it has.

use std::io;
use std::path::Path;

use berth_model::{MachineCounters, Result};
use berth_protocol::Request;
use berth_runtime::link::Link;
use berth_store::SavedMachine;

/// Why a machine has ended by itself.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Death {
    /// The guest reset itself, and this is what the console says of a panic, or of the agent's failure.
    #[error("the guest failed: {0}")]
    GuestFailed(String),
    #[error("the guest reset itself")]
    GuestReset,
    #[error("the guest halted")]
    GuestHalted,
    /// A process of the machine gave up, exited or was killed.
    #[error("{0}")]
    Host(String),
}

pub trait Machine: Send + Sync + 'static {
    /// Opens a channel to the agent. An error means that the request never left.
    fn open(&self, request: &Request) -> impl Future<Output = io::Result<Link>> + Send;

    fn set_paused(&self, paused: bool) -> impl Future<Output = Result> + Send;

    /// As resuming, and it also undoes a SIGSTOP from someone else.
    fn wake(&self) -> impl Future<Output = Result> + Send;

    /// Completes when a write of the guest's has found the host's disk full. That waits for [`Machine::retry_disk`].
    fn disk_full(&self) -> impl Future<Output = ()> + Send;

    fn retry_disk(&self) -> impl Future<Output = Result> + Send;

    /// Makes the machine die if its guest has halted for good.
    fn end_if_halted(&self) -> impl Future<Output = Result> + Send;

    /// Lets the guest find the volumes that were hidden while it booted for a template.
    fn show_volumes(&self) -> impl Future<Output = Result> + Send;

    /// Writes the state and the memory. The machine must be paused.
    fn save(&self, to: &SavedMachine) -> impl Future<Output = Result> + Send;

    /// Writes which pages of its snapshot the guest has changed.
    fn save_working_set(&self, to: &Path) -> impl Future<Output = Result> + Send;

    /// Any answer also shows that the machine lived when it was asked.
    fn counters(&self) -> impl Future<Output = Result<MachineCounters>> + Send;

    /// One caller must be awaiting this for as long as the others are used: they make progress through it.
    fn death(&self) -> impl Future<Output = Death> + Send;

    /// Returns once nothing of the machine runs or has the disk.
    fn destroy(&self);

    /// Kills it, and does not wait for the host to take back its memory. Until then it may have its own disk's lock,
    /// but nothing of it has a share or a volume.
    fn abandon(&self) -> impl Future<Output = ()> + Send {
        async { self.destroy() }
    }

    fn vmm_pid(&self) -> Option<i32>;

    /// The console's last lines, with nothing in them that a terminal would obey.
    fn console_tail(&self) -> Vec<String>;
}
