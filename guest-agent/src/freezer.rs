//! Keeps every process still, for a snapshot or for exports. They go on once none of those needs it.

use std::io;
use std::time::Duration;

use berth_protocol::{Code, ProcessId, Refusal};
use parking_lot::Mutex;
use tracing::warn;

use crate::cgroup;

/// A process stops once it has finished the system call that it is in.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(50);

#[derive(Debug, Default)]
struct Reasons {
    snapshot: bool,
    exporters: Vec<ProcessId>,
}

#[derive(Debug, Default)]
pub struct Freezer(Mutex<Reasons>);

/// The processes stand still until it is dropped.
pub struct Hold<'a> {
    freezer: &'a Freezer,
    exporter: ProcessId,
}

impl Freezer {
    fn change(&self, change: impl FnOnce(&mut Reasons)) -> io::Result<()> {
        let mut reasons = self.0.lock();
        change(&mut reasons);
        cgroup::freeze_all(reasons.snapshot || !reasons.exporters.is_empty())
    }

    pub fn set_for_snapshot(&self, frozen: bool) -> io::Result<()> {
        self.change(|reasons| reasons.snapshot = frozen)
    }

    pub fn exporters(&self) -> Vec<ProcessId> {
        self.0.lock().exporters.clone()
    }

    pub async fn hold(&self, exporter: ProcessId) -> Result<Hold<'_>, Refusal> {
        let failed = |error| Refusal::new(Code::GuestFailed, format!("cannot freeze the processes: {error}"));
        let hold = Hold { freezer: self, exporter: exporter.clone() };
        self.change(|reasons| reasons.exporters.push(exporter)).map_err(failed)?;
        match tokio::time::timeout(FREEZE_TIMEOUT, cgroup::all_frozen()).await {
            Ok(frozen) => frozen.map(|()| hold).map_err(failed),
            Err(_) => Err(failed(io::Error::other("one of them does not stop; stop the sandbox, and try again"))),
        }
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.freezer.change(|reasons| reasons.exporters.retain(|id| *id != self.exporter)) {
            warn!(%error, "cannot let the processes go on");
        }
    }
}
