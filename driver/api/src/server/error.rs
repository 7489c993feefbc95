//! A failure as the API tells it.

use axum::Json;
use axum::http::header::WWW_AUTHENTICATE;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use berth_client::{Code, Error};
use serde::Serialize;
use utoipa::ToSchema;

/// A message may quote what a caller or a guest has sent.
const MAX_MESSAGE: usize = 8 << 10;

pub type Answer<T> = Result<T, Failure>;

#[derive(Debug)]
pub struct Failure(pub Error);

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Error)]
pub struct ErrorBody {
    /// It is stable, and the texts are not.
    code: String,
    /// The cause and the remedy together.
    message: String,
    cause: String,
    remedy: String,
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

fn status(code: Code) -> StatusCode {
    use Code::*;
    match code {
        InvalidArgument | BeyondOutput | BeyondInput => StatusCode::BAD_REQUEST,
        Unauthenticated => StatusCode::UNAUTHORIZED,
        NotAllowed | PermissionDenied | FileDenied => StatusCode::FORBIDDEN,
        NoSuchSandbox | NoSuchProcess | NoSuchImage | NoSuchSnapshot | NoSuchVolume | NoSuchFile | NoSuchRoute => {
            StatusCode::NOT_FOUND
        }
        NameTaken | NotRunning | StillRunning | Paused | Stopping | Stale | Suspended | Outdated | IdTaken
        | ProcessEnded | InputBusy | InputClosed | ImageInUse | VolumeInUse | CannotListen | WrongFileType
        | FolderNotEmpty | KeyReused | Cancelled => StatusCode::CONFLICT,
        ProcessLost | OutputGone => StatusCode::GONE,
        FileChanged => StatusCode::PRECONDITION_FAILED,
        Unsupported | CommandNotFound | NotExecutable | NoSuchUser | NoSuchWorkdir | CopyFailed | InvalidImage
        | WrongPlatform | UnlikeCpu | GuestFull | NoKvm | NoKernel => StatusCode::UNPROCESSABLE_ENTITY,
        LoginRefused | RegistryUnreachable | BootFailed | GuestFailed | GuestUnresponsive | ConnectionRefused
        | ChannelLost | Disconnected | ProtocolError => StatusCode::FAILED_DEPENDENCY,
        LimitReached => StatusCode::TOO_MANY_REQUESTS,
        NoSpace => StatusCode::INSUFFICIENT_STORAGE,
        InvalidSetting | MachineFailed | KernelBuildFailed | MissingProgram | Damaged | NewerFormat | FileError
        | SystemError | Unknown => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

/// In place of the command line's.
fn own_remedy(code: Code) -> Option<&'static str> {
    Some(match code {
        Code::NoSuchSandbox => "GET /v1/sandboxes lists them",
        Code::NoSuchSnapshot => "GET /v1/snapshots lists them",
        Code::NoSuchVolume => "GET /v1/volumes lists them",
        Code::NoSuchProcess => "list the sandbox's processes",
        Code::NotRunning => "start it",
        Code::Paused => "resume it",
        Code::CommandNotFound => "install it, or give its whole path",
        Code::NoSuchWorkdir => "name another workdir",
        Code::Stopping => "wait until it has stopped, and start it",
        Code::ProcessEnded => "read its status",
        Code::ConnectionRefused => "start a server on that port first",
        Code::InputBusy => "wait until it has finished",
        Code::ChannelLost => "ask again, from the offsets that you have reached",
        _ => return None,
    })
}

fn usual_remedy(code: Code) -> &'static str {
    match status(code) {
        StatusCode::FAILED_DEPENDENCY => "try again, and see the sandbox's events if it goes on",
        status if status.is_server_error() => "have the server's operator run `berth doctor`",
        _ => "change the request",
    }
}

/// `--disk-only` is `disk_only` here.
fn with_fields_for_flags(remedy: &str) -> String {
    let word = |word: &str| word.strip_prefix("--").map_or(word.into(), |flag| flag.replace('-', "_"));
    remedy.split(' ').map(word).collect::<Vec<String>>().join(" ")
}

impl From<&Error> for ErrorBody {
    /// berth's messages are a cause, a semicolon and a remedy. A reason that they quote may have one too.
    fn from(error: &Error) -> Self {
        let code = error.code();
        let text: String = error.to_string().chars().take(MAX_MESSAGE).collect();
        let mut depth = 0;
        let ends_cause = |(at, letter): &(usize, char)| {
            depth += i32::from(*letter == '(') - i32::from(*letter == ')');
            depth <= 0 && text[*at..].starts_with("; ")
        };
        let (cause, remedy) = match text.char_indices().find(ends_cause).map(|(at, _)| at) {
            Some(at) => (&text[..at], &text[at + 2..]),
            None => (&text[..], usual_remedy(code)),
        };
        let remedy = match own_remedy(code) {
            Some(own) => own.into(),
            // That one names an option of the server's.
            None if code == Code::NotAllowed => remedy.into(),
            None => with_fields_for_flags(remedy),
        };
        Self { code: code.name().into(), message: format!("{cause}; {remedy}"), cause: cause.into(), remedy }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = status(self.0.code());
        if status.is_server_error() {
            tracing::warn!("{}", self.0);
        }
        let mut response = (status, Json(ErrorBody::from(&self.0))).into_response();
        if status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
