//! A process together with all that it has started.

use berth_model::call::Call;
use berth_model::{Capability, ProcessId, ProcessInfo, Result};
use serde::{Deserialize, Serialize};

use crate::sandbox::Sandbox;

/// A Linux process in the guest, as the guest describes it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TaskInfo {
    pub pid: u32,
    pub parent_pid: u32,
    pub user: String,
    pub cpu_millis: u64,
    /// What it has resident.
    pub memory_bytes: u64,
    /// Cut to 300 bytes.
    pub command: String,
    /// The process that it is, or that started it. An SSH session without a name has none.
    pub process: Option<ProcessId>,
    /// That process has exited.
    pub is_leftover: bool,
}

impl Sandbox {
    async fn ask_of_trees<T: serde::de::DeserializeOwned>(&self, call: Call) -> Result<T> {
        self.require_of_guest(Capability::ProcessTrees).await?;
        self.ask(call).await
    }

    /// The first 4,096.
    pub async fn tasks(&self) -> Result<Vec<TaskInfo>> {
        self.ask_of_trees(Call::Tasks).await
    }

    /// Signals all that a process has started, also after its exit. After SIGKILL it returns once they are gone.
    pub async fn signal_tree(&self, id: &ProcessId, signal: u8) -> Result {
        self.ask_of_trees(Call::SignalTree { id: id.clone(), signal }).await
    }

    /// Kills all of a process, and forgets its status and its output, so that its id can start another.
    pub async fn retire(&self, id: &ProcessId) -> Result {
        self.ask_of_trees(Call::Retire(id.clone())).await
    }

    /// The process with this id, if there is one, as the host last heard of it.
    pub async fn process(&self, id: &ProcessId) -> Result<Option<ProcessInfo>> {
        if self.require(Capability::Update).is_ok()
            && let Some(process) = self.ask_if_running(Call::Process(id.clone())).await?
        {
            return Ok(process);
        }
        Ok(self.processes().await?.into_iter().find(|process| process.id == *id))
    }
}
