//! The processes of a machine, which are the keeper's children.

use std::fmt;

use berth_vmm::{Part, Role};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;
use tracing::warn;

#[derive(Debug, Clone, Copy)]
pub struct PartExit {
    pub role: Role,
    pub pid: Pid,
    pub status: WaitStatus,
}

impl fmt::Display for PartExit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.role {
            Role::Vmm => "the vmm",
            Role::Emulator => "QEMU",
            Role::FileServer => "the file server",
        };
        match self.status {
            WaitStatus::Exited(_, code) => write!(f, "{name} exited with status {code}"),
            WaitStatus::Signaled(_, signal, _) => write!(f, "{name} was killed by {signal}"),
            _ => write!(f, "{name} has ended"),
        }
    }
}

/// Those that have not been reaped. Dropping it kills them.
#[derive(Debug)]
pub struct Parts(pub Vec<Part>);

impl Parts {
    pub fn pid(&self, role: Role) -> Option<Pid> {
        self.0.iter().find(|part| part.role == role).map(|part| part.pid)
    }

    pub fn wake(&self) -> nix::Result<()> {
        self.0.iter().try_for_each(|part| kill(part.pid, Signal::SIGCONT))
    }

    /// Kills them all, and keeps only the file server to be reaped. Init reaps the rest once the keeper has ended.
    pub fn abandon_engine(&mut self) {
        self.kill();
        self.0.retain(|part| part.role == Role::FileServer);
    }

    fn kill(&self) {
        for part in &self.0 {
            if let Err(error) = kill(part.pid, Signal::SIGKILL) {
                warn!(%error, ?part, "cannot kill a part of the machine");
            }
        }
    }

    /// Kills and reaps them all. One that had begun to exit keeps its own status.
    pub fn destroy(&mut self) -> Vec<PartExit> {
        let mut exits = Vec::new();
        self.kill();
        for Part { role, pid } in std::mem::take(&mut self.0) {
            match waitpid(pid, None) {
                Ok(status) => exits.push(PartExit { role, pid, status }),
                Err(error) => warn!(%error, ?role, "cannot reap a part of the machine"),
            }
        }
        exits
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        self.destroy();
    }
}
