//! A failure, in each of the three ways in which E2B tells one.

use std::fmt::Display;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use berth_client::{Code, Error};
use serde_json::{Value, json};

/// A message may quote what a caller or a guest has sent.
const MAX_MESSAGE: usize = 8 << 10;

/// berth's remedies name its flags, for which E2B has these.
const OPTIONS: [(&str, &str); 4] =
    [("--workdir", "`cwd`"), ("--user", "`user`"), ("--cpus", "`cpuCount`"), ("--memory", "`memoryMB`")];

pub type Answer<T> = Result<T, Failure>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Invalid,
    Unauthenticated,
    Forbidden,
    NotFound,
    /// The sandbox is not there, or does not run.
    Gone,
    Exists,
    Conflict,
    Exhausted,
    Full,
    Unreachable,
    Busy,
    TimedOut,
    Internal,
}

#[derive(Debug)]
pub struct Failure {
    pub kind: Kind,
    pub message: String,
}

impl Kind {
    pub fn because(self, message: impl Display) -> Failure {
        Failure { kind: self, message: message.to_string().chars().take(MAX_MESSAGE).collect() }
    }

    /// With its name in the Connect protocol.
    fn status(self) -> (StatusCode, &'static str) {
        match self {
            Self::Invalid => (StatusCode::BAD_REQUEST, "invalid_argument"),
            Self::Unauthenticated => (StatusCode::UNAUTHORIZED, "unauthenticated"),
            Self::Forbidden => (StatusCode::FORBIDDEN, "permission_denied"),
            Self::NotFound => (StatusCode::NOT_FOUND, "not_found"),
            Self::Gone | Self::Unreachable => (StatusCode::BAD_GATEWAY, "unavailable"),
            Self::Exists => (StatusCode::CONFLICT, "already_exists"),
            Self::Conflict => (StatusCode::CONFLICT, "failed_precondition"),
            Self::Exhausted => (StatusCode::TOO_MANY_REQUESTS, "resource_exhausted"),
            Self::Full => (StatusCode::INSUFFICIENT_STORAGE, "resource_exhausted"),
            Self::Busy => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            Self::TimedOut => (StatusCode::GATEWAY_TIMEOUT, "deadline_exceeded"),
            Self::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
        }
    }
}

/// The SDKs look for the words `was not found`.
pub fn gone(why: impl Display) -> Failure {
    Kind::Gone.because(format!("the sandbox was not found: {why}"))
}

pub fn not_honoured(option: &str, remedy: &str) -> Failure {
    Kind::Invalid.because(format!("berth does not honour `{option}`; {remedy}"))
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        use Code::*;
        let error = error.into();
        let kind = match error.code() {
            NoSuchSandbox | NotRunning | Stopping | Stale | Suspended | Paused => return gone(error),
            InvalidArgument | Unsupported | CommandNotFound | NotExecutable | NoSuchWorkdir | WrongFileType
            | InvalidImage | WrongPlatform | InputClosed => Kind::Invalid,
            Unauthenticated | NoSuchUser => Kind::Unauthenticated,
            NotAllowed | PermissionDenied | FileDenied | LoginRefused => Kind::Forbidden,
            NoSuchProcess | ProcessEnded | ProcessLost | NoSuchImage | NoSuchSnapshot | NoSuchFile => Kind::NotFound,
            NameTaken | InputBusy | FolderNotEmpty | Outdated | UnlikeCpu => Kind::Conflict,
            LimitReached => Kind::Exhausted,
            GuestFull | NoSpace => Kind::Full,
            ConnectionRefused | GuestUnresponsive | ChannelLost | Disconnected => Kind::Unreachable,
            _ => Kind::Internal,
        };
        let in_own_words = |text: String, (flag, option): &(&str, &str)| text.replace(flag, option);
        kind.because(OPTIONS.iter().fold(error.to_string(), in_own_words))
    }
}

impl Failure {
    fn status(&self) -> StatusCode {
        if self.kind == Kind::Internal {
            tracing::warn!("{}", self.message);
        }
        self.kind.status().0
    }

    pub fn plain_object(&self) -> Value {
        json!({"code": self.kind.status().0.as_u16(), "message": self.message})
    }

    pub fn rpc_object(&self) -> Value {
        json!({"code": self.kind.status().1, "message": self.message})
    }

    /// As it is from the control API, whose callers would repeat a change after a 502.
    pub fn for_control(self) -> Self {
        let kind = match self.kind {
            Kind::Gone => Kind::NotFound,
            Kind::Unreachable => Kind::Internal,
            other => other,
        };
        Self { kind, ..self }
    }

    pub fn plain(self) -> Response {
        (self.status(), Json(self.plain_object())).into_response()
    }

    pub fn rpc(self) -> Response {
        (self.status(), Json(self.rpc_object())).into_response()
    }
}
