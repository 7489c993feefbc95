//! A command to run, and what to see of it.

use std::time::Duration;

use berth_model::{OnDisconnect, Position, ProcessId, WindowSize};
use serde::{Deserialize, Serialize};

/// What to run. Whatever is unset comes from the sandbox.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessSpec {
    pub argv: Vec<String>,
    pub env: Vec<(String, String)>,
    pub workdir: Option<String>,
    /// `NAME`, `UID`, or either followed by `:GROUP`.
    pub user: Option<String>,
    pub terminal: Option<WindowSize>,
    /// Whether clients may write standard input. Otherwise it is empty.
    pub stdin: bool,
    pub timeout: Option<Duration>,
}

/// A command to run in a sandbox.
#[derive(Debug, Clone, Default)]
pub struct Exec {
    /// Random if unset.
    pub id: Option<ProcessId>,
    pub spec: ProcessSpec,
    pub on_disconnect: OnDisconnect,
}

impl Exec {
    pub fn new(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            spec: ProcessSpec { argv: argv.into_iter().map(Into::into).collect(), ..ProcessSpec::default() },
            ..Self::default()
        }
    }

    pub fn id(self, id: ProcessId) -> Self {
        Self { id: Some(id), ..self }
    }

    /// Gives the process a standard input that clients can write.
    pub fn stdin(mut self) -> Self {
        self.spec.stdin = true;
        self
    }

    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.spec.timeout = Some(timeout);
        self
    }
}

impl From<ProcessSpec> for berth_model::ProcessSpec {
    fn from(spec: ProcessSpec) -> Self {
        let ProcessSpec { argv, env, workdir, user, terminal, stdin, timeout } = spec;
        Self { argv, env, workdir, user, terminal, stdin, timeout }
    }
}

impl From<Exec> for berth_client::Exec {
    fn from(exec: Exec) -> Self {
        Self { id: exec.id, spec: exec.spec.into(), on_disconnect: exec.on_disconnect }
    }
}

/// What a client wants of a process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum View {
    /// Output until the exit, and the right to write input if `input`.
    Follow { from: Position, input: bool },
    /// The output kept so far.
    Kept,
    /// The exit alone.
    Exit,
    /// Nothing but the answer.
    Nothing,
}

impl From<View> for berth_model::View {
    fn from(view: View) -> Self {
        match view {
            View::Follow { from, input } => Self::Follow { from, input },
            View::Kept => Self::Kept,
            View::Exit => Self::Exit,
            View::Nothing => Self::Nothing,
        }
    }
}
