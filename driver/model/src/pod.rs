//! What makes a sandbox a container of a Kubernetes pod, or another of containerd's.

use std::path::PathBuf;

use berth_protocol::Privileges;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pod {
    /// The keeper listens and dials in it, and the guest has its addresses.
    pub network_namespace: Option<PathBuf>,
    /// The folders of those that the keeper joins, before it starts the machine.
    pub cgroups: Vec<PathBuf>,
    pub oom_score_adjustment: i32,
    /// What the processes may use together, which is less than the guest has.
    pub memory_limit: Option<u64>,
    pub privileges: Privileges,
    pub copies: Vec<CopiedMount>,
}

/// A small file or folder of the host's. The guest has a copy in its memory, which the keeper keeps current.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopiedMount {
    pub host: PathBuf,
    pub guest: String,
    pub read_only: bool,
    /// It is a file for the guest to write. The host gets its end when the sandbox stops.
    pub is_returned: bool,
}

impl Pod {
    pub const NO_SNAPSHOTS: &str = "a pod's container cannot be saved apart from its pod; use `berth commit`";
}
