//! What is said on the control link, which the agent opens once it can serve.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::close::Close;
use crate::exec::{Exit, Offsets, ProcessId, ProcessSpec};
use crate::pod::{CopyChange, Listening, Privileges};
use crate::refusal::Refusal;
use crate::version::Protocol;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessReport {
    pub id: ProcessId,
    pub pid: u32,
    pub written: Offsets,
    pub exit: Option<Exit>,
}

/// Everything that makes a booted guest one sandbox. No boot template holds any of it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    pub hostname: String,
    pub since_epoch: Duration,
    pub entropy: [u8; 32],
    pub env: Vec<(String, String)>,
    pub workdir: Option<String>,
    pub user: Option<String>,
    pub shares: Vec<ShareMount>,
    pub fixtures: Fixtures,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShareMount {
    /// Its name in the root of the device for shares.
    pub tag: String,
    pub target: String,
    pub read_only: bool,
}

/// What a sandbox has beyond its [`Setup`], which cannot grow. A new variant goes last.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Extra {
    /// Each is on the next disk after the sandbox's own.
    Volume {
        target: String,
        read_only: bool,
    },
    /// `options` are as `mount -o` takes them.
    Tmpfs {
        target: String,
        options: String,
    },
    ShmSize(u64),
    /// `resource` is the number that `setrlimit` has for it.
    Limit {
        resource: u32,
        soft: u64,
        hard: u64,
    },
    ReadOnlyRoot,
    SearchDomain(String),
    /// What all processes may use together, in thousandths of a CPU.
    CpuQuota(u32),
    /// The sandbox's disk may be larger than its file system.
    GrowDisk,
    /// The main process is PID 1 of a namespace, which the others join.
    MainIsInit,
    Privileges(Box<Privileges>),
    /// What all processes may use together, in bytes.
    MemoryLimit(u64),
    /// `eth0` has these, and the guest shares the ports of their network namespace.
    PodAddresses(Vec<IpAddr>),
    /// A place in memory that [`Question::ChangeCopy`] fills. They are numbered from 0.
    Copy {
        target: String,
        is_folder: bool,
        read_only: bool,
    },
}

/// What a guest's programs need for a sandbox's secrets and authorities. It takes the place of any earlier one.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trust {
    /// To be trusted beside the image's, in PEM.
    pub authorities: String,
    /// The host's, for an image that has none.
    pub system_authorities: String,
    /// Each secret's variable, with its placeholder.
    pub placeholders: Vec<(String, String)>,
}

/// A Linux process in the guest.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskReport {
    pub pid: u32,
    pub parent_pid: u32,
    pub user: String,
    pub cpu_millis: u64,
    pub memory_bytes: u64,
    pub command: String,
    /// The process that it is, or that started it. An SSH session without a name has none.
    pub process: Option<ProcessId>,
    /// That process has exited.
    pub is_leftover: bool,
}

/// What an embedding program needs in place before the main process starts.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fixtures {
    /// Folders that get an empty tmpfs, with its mode.
    pub tmpfs: Vec<(String, u32)>,
    /// Links to make where the image has nothing or an ordinary folder: the path, and its target.
    pub links: Vec<(String, String)>,
    pub account: Option<Account>,
    pub files: Vec<GuestFile>,
    /// More lines for `/etc/hosts`.
    pub hosts: Vec<String>,
    /// Values for paths under `/proc/sys`.
    pub sysctls: Vec<(String, String)>,
    /// Ports on the guest's loopback that lead to the same port on the host's.
    pub host_ports: Vec<u16>,
}

/// A user and group that must exist and own `home`. `id` applies if the image has none of that name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub id: u32,
    pub home: String,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GuestFile {
    pub path: String,
    pub mode: u32,
    pub text: String,
}

impl std::fmt::Debug for GuestFile {
    /// Leaves out the text, which may be a credential.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("GuestFile").field("path", &self.path).finish_non_exhaustive()
    }
}

/// From the keeper; each gets one `Answer`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Question {
    Setup(Box<Setup>),
    /// The heartbeat.
    Time,
    /// Signals a process's group.
    Signal(ProcessId, u8),
    Processes,
    Usage,
    KernelLog,
    /// Stops every process for a snapshot, or lets them go on. `Setup` lets them go on too.
    Freeze(bool),
    /// Sends `main_signal` to the main process and SIGTERM to the rest, kills what is left after
    /// `grace`, and flushes the disk.
    Shutdown {
        grace: Duration,
        main_signal: u8,
    },
    /// Writes out what is cached. It needs `Capability::Flush`.
    Flush,
    /// Comes before the `Setup` of a guest that has just booted, and so has this build's agent.
    Prepare(Vec<Extra>),
    /// It needs `Capability::ProcessTrees`, as the next does.
    Tasks,
    /// Signals all that a process has started, also after its exit. After SIGKILL, the answer waits for their end.
    SignalTree(ProcessId, u8),
    /// It needs `Capability::Secrets`.
    Trust(Trust),
    ChangeCopy(u32, Vec<CopyChange>),
    /// The end of a copy that is one file.
    ReadCopy(u32),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Done,
    /// The guest's wall clock, since the epoch.
    Time(Duration),
    Processes(Vec<ProcessReport>),
    Usage(GuestUsage),
    KernelLog(Vec<u8>),
    Tasks(Vec<TaskReport>),
    Contents(Vec<u8>),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GuestUsage {
    pub memory_total_bytes: u64,
    pub memory_available_bytes: u64,
    pub disk_total_bytes: u64,
    pub disk_used_bytes: u64,
    pub cpu_micros: u64,
    pub tasks: u64,
    pub output_kept_bytes: u64,
}

/// From the keeper; not answered.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// Kills a process and all that it started.
    Kill(ProcessId),
    /// The keeper no longer remembers this finished process, so the agent need not.
    Forget(ProcessId),
    /// Moves the wall clock. A step, unlike a time, stays right however late it arrives.
    StepClock {
        micros: i64,
    },
    /// The connection that a `Notice::Dial` asked for was denied, or failed.
    Reject {
        dial: u32,
    },
    Resolved {
        query: u32,
        response: Vec<u8>,
    },
    /// Ends a supervised task, to test that its death is noticed. Only debug builds obey.
    Sabotage {
        task: String,
        panic: bool,
    },
    /// What this generation speaks. It is the first message to an agent that offered more than version 1.
    Agree(Protocol),
    /// What came of a `Notice::StartSession`.
    SessionStarted {
        ticket: u32,
        result: Result<SessionStart, Refusal>,
    },
    /// As `Reject`, for a `Notice::DialUdp`.
    RejectUdp {
        dial: u32,
    },
}

/// From the agent; not answered as such.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    Process(ProcessReport),
    /// A program wants to connect. The keeper opens a `Request::Egress`, or orders a `Reject`.
    Dial {
        dial: u32,
        to: SocketAddr,
    },
    /// A DNS query. The answer to a `datagram` must fit the size that it announces.
    Resolve {
        query: u32,
        request: Vec<u8>,
        datagram: bool,
    },
    /// A channel opened inside the SSH connection `parent`.
    SshOpened {
        parent: u64,
        inner: u32,
        target: String,
    },
    SshClosed {
        parent: u64,
        inner: u32,
        bytes_in: u64,
        bytes_out: u64,
        close: Close,
    },
    /// A task that the agent needs has died.
    Failing(String),
    /// An error that the agent has survived, for the keeper's log. It needs `Capability::AgentWarnings`.
    Warning(String),
    /// An SSH client wants this process. The keeper starts it as it does any other, unless the id names it already.
    /// It needs `Capability::SshSessions`.
    StartSession {
        ticket: u32,
        session: Box<Session>,
    },
    /// The kernel has killed `kills` of what `process` is or has started. It needs `Capability::ProcessTrees`.
    OutOfMemory {
        process: Option<ProcessId>,
        kills: u64,
    },
    /// A program has sent the first datagram of a flow. The keeper opens a `Request::EgressUdp`, or orders a
    /// `RejectUdp`. It needs `Capability::Udp`.
    DialUdp {
        dial: u32,
        to: SocketAddr,
    },
    /// All that listens in a pod's guest, whenever that has changed.
    Listening(Vec<Listening>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Session {
    pub id: ProcessId,
    pub spec: ProcessSpec,
    /// It is one that people type in. Such a session takes the place of another that has ended.
    pub renewable: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum SessionStart {
    Ready,
    /// It takes the place of one from an earlier generation.
    ReplacesEarlier,
}
