//! What can go wrong. Each failure has a stable [`Code`], and a message that names its cause and its remedy.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use berth_protocol::{Close, Code, Offsets, ProcessId, Refusal};

use crate::name::{BadName, Name};
use crate::status::State;

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no sandbox {0}; `berth ps -a` lists them")]
    NoSuchSandbox(Name),
    #[error("there is no snapshot {0}; `berth snapshots` lists them")]
    NoSuchSnapshot(Name),
    #[error("the name {0} is taken; choose another, or remove what has it")]
    NameTaken(Name),
    #[error("sandbox {name} is {state}{}; run `berth start {name}`", in_brackets(reason))]
    NotRunning { name: Name, state: State, reason: Option<String> },
    #[error("sandbox {0} is running; stop it first, or use `berth rm -f`")]
    StillRunning(Name),
    /// The keeper or the agent turned the request down, and nothing was started.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The process may have run, and may still be running. Spawning it again under this id, or attaching at these
    /// offsets, goes on where this channel stopped.
    #[error(
        "lost the channel to {sandbox}/{id} ({close}); resume with `berth attach --from {},{} {sandbox}/{id}`",
        offsets.stdout, offsets.stderr
    )]
    ChannelLost { sandbox: Name, id: ProcessId, offsets: Offsets, close: Close },
    /// A request that concerns no process got no whole answer.
    #[error("lost the channel to {sandbox} ({close}); `berth events {sandbox}` has the record")]
    Disconnected { sandbox: Name, close: Close },
    #[error("{} has format {found}, which is newer than this berth; upgrade berth", path.display())]
    Format { path: PathBuf, found: u32 },
    #[error("{}: {error}{}", path.display(), remedy(error))]
    File { path: PathBuf, error: io::Error },
    #[error("a system call failed: {0}")]
    System(io::Error),
    /// The failure of a part that has an error type of its own: the image store, the vmm or a copy.
    #[error("{error}")]
    Part { code: Code, error: Box<dyn std::error::Error + Send + Sync> },
    /// A failure of which a program needs to know only the code.
    #[error("{message}")]
    Failed { code: Code, message: String },
}

fn remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "; make room on that disk",
        _ => "",
    }
}

fn in_brackets(reason: &Option<String>) -> String {
    match reason {
        Some(reason) => format!(" ({reason})"),
        None => String::new(),
    }
}

impl Error {
    pub fn new(code: Code, message: impl Display) -> Self {
        Self::Failed { code, message: message.to_string() }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    /// The sandbox's keeper or agent is too old for `feature`.
    pub fn outdated(name: &Name, feature: &str) -> Self {
        let remedy = format!("run `berth stop {name}` and `berth start {name}`");
        Self::new(
            Code::Outdated,
            format!("sandbox {name} was started by an older berth, which lacks {feature}; {remedy}"),
        )
    }

    pub fn part(code: Code, error: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::Part { code, error: Box::new(error) }
    }

    pub fn code(&self) -> Code {
        match self {
            Self::NoSuchSandbox(_) => Code::NoSuchSandbox,
            Self::NoSuchSnapshot(_) => Code::NoSuchSnapshot,
            Self::NameTaken(_) => Code::NameTaken,
            Self::NotRunning { .. } => Code::NotRunning,
            Self::StillRunning(_) => Code::StillRunning,
            Self::Refused(refusal) => refusal.code(),
            Self::ChannelLost { .. } => Code::ChannelLost,
            Self::Disconnected { .. } => Code::Disconnected,
            Self::Format { .. } => Code::NewerFormat,
            Self::File { error, .. } => match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Code::NoSpace,
                io::ErrorKind::InvalidData => Code::Damaged,
                _ => Code::FileError,
            },
            Self::System(_) => Code::SystemError,
            Self::Part { code, .. } | Self::Failed { code, .. } => *code,
        }
    }

    /// Whether the command that was asked for may have run. If not, it certainly did not.
    pub fn may_have_run(&self) -> bool {
        matches!(self, Self::ChannelLost { .. })
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::System(error)
    }
}

impl From<nix::Error> for Error {
    fn from(errno: nix::Error) -> Self {
        Self::System(errno.into())
    }
}

impl From<BadName> for Error {
    fn from(error: BadName) -> Self {
        Self::invalid(error)
    }
}

impl From<Error> for Refusal {
    /// How a keeper's own failure reaches its client.
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(refusal) => refusal,
            other => Self::new(other.code(), other),
        }
    }
}

/// Names the file in an I/O error: `File::open(&path).map_err(at(&path))`.
pub fn at<E: Into<io::Error>>(path: impl AsRef<Path>) -> impl FnOnce(E) -> Error {
    move |error| {
        // A keeper works in its sandbox's folder, and whoever reads the error does not.
        let whole = std::path::absolute(&path).ok().filter(|_| path.as_ref().starts_with("."));
        Error::File { path: whole.unwrap_or_else(|| path.as_ref().into()), error: error.into() }
    }
}
