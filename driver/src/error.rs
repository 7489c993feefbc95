//! What can go wrong, and what each failure says about the command that was asked for.

use std::io;
use std::path::PathBuf;

use berth_model::{Offsets, ProcessId};
use berth_runtime::copy::CopyError;

use crate::released::channel::Close;
use crate::released::name::Name;
use crate::released::refusal::Refusal;
use crate::released::state::State;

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
    #[error("{}", berth_model::Error::NotRunning { name: name.0.clone(), state: (*state).into(), reason: reason.clone() })]
    NotRunning { name: Name, state: State, reason: Option<String> },
    #[error("sandbox {0} is running; stop it first, or use `berth rm -f`")]
    StillRunning(Name),
    /// The request was turned down, and nothing was started.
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
    #[error(transparent)]
    Image(#[from] berth_image::Error),
    #[error(transparent)]
    Machine(#[from] berth_vmm::Error),
    #[error(transparent)]
    Copy(#[from] CopyError),
    #[error("{} has format {found}, which is newer than this berth; upgrade berth", path.display())]
    Format { path: PathBuf, found: u32 },
    #[error("{}: {error}", path.display())]
    File { path: PathBuf, error: io::Error },
    #[error("a system call failed: {0}")]
    System(io::Error),
}

impl Error {
    /// Whether the command that was asked for may have run. If not, it certainly did not.
    pub fn may_have_run(&self) -> bool {
        matches!(self, Self::ChannelLost { .. })
    }

    pub(crate) fn invalid(why: impl ToString) -> Self {
        Self::Invalid(why.to_string())
    }

    fn from_part(error: Box<dyn std::error::Error + Send + Sync>) -> Self {
        let error = match error.downcast() {
            Ok(image) => return Self::Image(*image),
            Err(other) => other,
        };
        let error = match error.downcast() {
            Ok(machine) => return Self::Machine(*machine),
            Err(other) => other,
        };
        match error.downcast() {
            Ok(copy) => Self::Copy(*copy),
            Err(other) => Self::invalid(other),
        }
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

impl From<berth_model::Error> for Error {
    fn from(error: berth_model::Error) -> Self {
        use berth_model::Error as Inner;
        match error {
            Inner::NoSuchSandbox(name) => Self::NoSuchSandbox(Name(name)),
            Inner::NoSuchSnapshot(name) => Self::NoSuchSnapshot(Name(name)),
            Inner::NameTaken(name) => Self::NameTaken(Name(name)),
            Inner::NotRunning { name, state, reason } => {
                Self::NotRunning { name: Name(name), state: state.into(), reason }
            }
            Inner::StillRunning(name) => Self::StillRunning(Name(name)),
            Inner::Refused(refusal) => Self::Refused(refusal.into()),
            Inner::ChannelLost { sandbox, id, offsets, close } => {
                Self::ChannelLost { sandbox: Name(sandbox), id, offsets, close: close.into() }
            }
            Inner::Disconnected { sandbox, close } => {
                Self::Disconnected { sandbox: Name(sandbox), close: close.into() }
            }
            Inner::Format { path, found } => Self::Format { path, found },
            Inner::File { path, error } => Self::File { path, error },
            Inner::System(error) => Self::System(error),
            Inner::Part { error, .. } => Self::from_part(error),
            Inner::Failed { message, .. } => Self::Invalid(message),
        }
    }
}
