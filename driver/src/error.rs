//! What can go wrong, and what each failure says about the command that was asked for.

use std::io;
use std::path::{Path, PathBuf};

use crate::{Close, Name, Offsets, ProcessId, Refusal, State};

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting or an argument is unusable.
    #[error("{0}")]
    Invalid(String),
    #[error("there is no sandbox {0}; `berth ps -a` lists them")]
    NoSuchSandbox(Name),
    #[error("there is no snapshot {0}; `berth snapshots` lists them")]
    NoSuchSnapshot(Name),
    #[error("the name {0} is taken; choose another, or remove what has it")]
    NameTaken(Name),
    #[error("sandbox {name} is {state}{}; run `berth start {name}`", reason.iter().map(|why| format!(" ({why})")).collect::<String>())]
    NotRunning { name: Name, state: State, reason: Option<String> },
    #[error("sandbox {0} is running; stop it first, or use `berth rm -f`")]
    StillRunning(Name),
    /// The request was turned down, and nothing was started.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The process may have run, and may still be running. Spawning it again under this id, or attaching at these
    /// offsets, goes on where this channel stopped.
    #[error("lost the channel to {sandbox}/{id} ({close}); resume with `berth attach --from {},{} {sandbox}/{id}`", offsets.stdout, offsets.stderr)]
    ChannelLost { sandbox: Name, id: ProcessId, offsets: Offsets, close: Close },
    /// A request that concerns no process got no whole answer.
    #[error("lost the channel to {sandbox} ({close}); `berth events {sandbox}` has the record")]
    Disconnected { sandbox: Name, close: Close },
    #[error(transparent)]
    Image(#[from] berth_image::Error),
    #[error(transparent)]
    Machine(#[from] berth_vmm::Error),
    #[error(transparent)]
    Copy(#[from] berth_runtime::copy::CopyError),
    #[error("{} has format {found}, which is newer than this berth; upgrade berth", path.display())]
    Format { path: PathBuf, found: u32 },
    #[error("{}: {error}", path.display())]
    File { path: PathBuf, error: io::Error },
    #[error("a system call failed: {0}")]
    System(io::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::System(error)
    }
}

impl From<nix::Error> for Error {
    fn from(error: nix::Error) -> Self {
        Self::System(error.into())
    }
}

impl Error {
    /// Whether the command that was asked for may have run. If not, it certainly did not.
    pub fn may_have_run(&self) -> bool {
        matches!(self, Self::ChannelLost { .. })
    }
}

pub(crate) fn at<E: Into<io::Error>>(path: impl AsRef<Path>) -> impl FnOnce(E) -> Error {
    move |error| Error::File { path: path.as_ref().into(), error: error.into() }
}

pub(crate) fn invalid<T>(why: impl Into<String>) -> Result<T> {
    Err(Error::Invalid(why.into()))
}
