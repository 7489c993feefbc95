//! What describes a process: its id, its command, its streams and its status.

use std::fmt;
use std::ops::{Index, IndexMut};
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Bytes of standard input that may be on their way to one process.
pub const INPUT_WINDOW: u32 = 512 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Stdout { "stdout" } else { "stderr" })
    }
}

/// One value for each output stream.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PerStream<T> {
    pub stdout: T,
    pub stderr: T,
}

/// A position in each output stream, in bytes from its start.
pub type Offsets = PerStream<u64>;

impl<T> PerStream<T> {
    pub fn from_fn(mut make: impl FnMut(Stream) -> T) -> Self {
        Self { stdout: make(Stream::Stdout), stderr: make(Stream::Stderr) }
    }
}

impl<T> Index<Stream> for PerStream<T> {
    type Output = T;

    fn index(&self, stream: Stream) -> &T {
        if stream == Stream::Stdout { &self.stdout } else { &self.stderr }
    }
}

impl<T> IndexMut<Stream> for PerStream<T> {
    fn index_mut(&mut self, stream: Stream) -> &mut T {
        if stream == Stream::Stdout { &mut self.stdout } else { &mut self.stderr }
    }
}

/// Names a process within its sandbox.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ProcessId(String);

#[derive(Debug, thiserror::Error)]
#[error("a process id is 1 to 64 letters, digits, '_', '.' or '-'")]
pub struct BadProcessId;

impl ProcessId {
    pub fn main() -> Self {
        Self("main".into())
    }

    /// An id for one of the agent's own helpers.
    pub fn internal(number: u64) -> Self {
        Self(format!(".helper-{number}"))
    }

    pub fn is_internal(&self) -> bool {
        self.0.starts_with(".helper-")
    }

    pub fn is_main(&self) -> bool {
        self.0 == "main"
    }
}

impl TryFrom<String> for ProcessId {
    type Error = BadProcessId;

    fn try_from(text: String) -> Result<Self, BadProcessId> {
        let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
        if plain && (1..=64).contains(&text.len()) { Ok(Self(text)) } else { Err(BadProcessId) }
    }
}

impl FromStr for ProcessId {
    type Err = BadProcessId;

    fn from_str(text: &str) -> Result<Self, BadProcessId> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for ProcessId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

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

/// How a process ended. Exactly one of `exit_code` and `signal` is set.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExitStatus {
    pub exit_code: Option<u8>,
    pub signal: Option<u8>,
    pub timed_out: bool,
    pub oom_killed: bool,
}

impl ExitStatus {
    /// The status as a shell would show it, with 124 for a time-out.
    pub fn code(&self) -> u8 {
        match self {
            Self { timed_out: true, .. } => 124,
            Self { exit_code: Some(code), .. } => *code,
            Self { signal, .. } => 128 | signal.unwrap_or(0),
        }
    }

    pub fn success(&self) -> bool {
        self.code() == 0
    }
}

/// A process's status, and where its output stood.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub status: ExitStatus,
    pub offsets: Offsets,
}

/// Where a client starts to read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Position {
    /// The oldest bytes still kept.
    Oldest,
    /// As `Oldest`, but a running terminal is joined at its end and told to redraw.
    Natural,
    /// Exactly here. Without `stderr`, that stream starts at its oldest byte.
    At { stdout: u64, stderr: Option<u64> },
}

impl Position {
    pub const START: Self = Self::At { stdout: 0, stderr: Some(0) };
}

impl From<Offsets> for Position {
    fn from(offsets: Offsets) -> Self {
        Self::At { stdout: offsets.stdout, stderr: Some(offsets.stderr) }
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
    /// The exit, and the right to write input, which it takes from another client with this view. It needs
    /// `Capability::Feeding`.
    Input,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attached {
    pub pid: u32,
    pub terminal: bool,
    /// The offsets of the first output that follows.
    pub from: Offsets,
    /// Bytes of input that the process has been given so far, by any client.
    pub input_offset: u64,
}
