//! The code interpreter: `guest/interpreter.py`, which is started by the first request for it.

use std::sync::Arc;

use async_stream::stream;
use axum::body::Body;
use axum::extract::Request;
use axum::http::HeaderValue;
use axum::http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use axum::response::Response;
use berth_client::{Code, ProcessInfo, ProcessState, Sandbox, random};
use tokio::net::UnixStream;
use tokio::runtime::Handle;
use tracing::debug;

use crate::error::{Answer, Failure, Kind};
use crate::front::Front;
use crate::hosted::{ACCESS_TOKEN, Hosted};
use crate::scripts::Script;
use crate::{preview, request};

pub const PORT: u16 = 49999;
const ID_PREFIX: &str = "interpreter-";
/// The header by which the script knows a request again.
const REQUEST_NUMBER: &str = "berth-request";

/// Has a cell interrupted if its client leaves. The end of its connection cannot stand for that, since a restart of
/// this server ends that too.
struct Leaving {
    number: HeaderValue,
    /// `None` once all of the answer has come.
    sandbox: Option<Sandbox>,
}

impl Leaving {
    fn watch(mut self, body: Body) -> Body {
        Body::from_stream(stream! {
            for await piece in body.into_data_stream() {
                yield piece;
            }
            self.finish();
        })
    }

    fn finish(&mut self) {
        self.sandbox = None;
    }
}

impl Drop for Leaving {
    fn drop(&mut self) {
        let (Some(sandbox), Ok(runtime)) = (self.sandbox.take(), Handle::try_current()) else { return };
        let number = self.number.clone();
        runtime.spawn(async move {
            if let Err(failure) = interrupt(&sandbox, number).await {
                debug!("cannot interrupt a cell: {}", failure.message);
            }
        });
    }
}

async fn interrupt(sandbox: &Sandbox, number: HeaderValue) -> Answer<()> {
    let request = Request::post("/interrupt").header(REQUEST_NUMBER, number).body(Body::empty());
    preview::forward(sandbox.connect(PORT).await?, request.expect("its parts are valid")).await.map(drop)
}

pub async fn serve(front: &Arc<Front>, id: &str, request: Request) -> Answer<Response> {
    let hosted = Hosted::find(front.client(), id)?;
    let (mut parts, body) = request.into_parts();
    let settings = &hosted.facts.settings;
    // For contexts, the Python SDK sends only the traffic token. That must not run code.
    let has_token = hosted.has_access_token(front, &parts.headers)
        || parts.uri.path().starts_with("/contexts") && hosted.has_traffic_token(front, &parts.headers);
    if !has_token && (settings.secure || !settings.public_traffic) {
        return Err(Kind::Unauthenticated.because("the sandbox's token is missing or wrong; connect to it again"));
    }
    // The script reads no chunks.
    let body = request::whole(body).await?;
    parts.headers.remove(TRANSFER_ENCODING);
    parts.headers.remove(ACCESS_TOKEN);
    parts.headers.insert(CONTENT_LENGTH, body.len().into());
    let number = HeaderValue::from(u64::from_le_bytes(random::bytes()));
    parts.headers.insert(REQUEST_NUMBER, number.clone());
    let hosted = hosted.running(front).await?;
    let guest = connect(&hosted).await?;
    let leaving = Leaving { number, sandbox: (parts.uri.path() == "/execute").then_some(hosted.sandbox) };
    let response = preview::forward(guest, Request::from_parts(parts, body.into())).await?;
    Ok(response.map(|body| leaving.watch(body)))
}

async fn connect(hosted: &Hosted) -> Answer<UnixStream> {
    match hosted.sandbox.connect(PORT).await {
        Err(error) if error.code() == Code::ConnectionRefused => start(hosted).await?,
        stream => return Ok(stream?),
    }
    Ok(hosted.sandbox.connect(PORT).await?)
}

/// The number of the one that is starting, or else of the next. So requests that come together start only one.
fn number(processes: &[ProcessInfo]) -> u64 {
    let wanted = |process: &ProcessInfo| {
        let number: u64 = process.id.to_string().strip_prefix(ID_PREFIX)?.parse().ok()?;
        Some(number.saturating_add((process.state != ProcessState::Running).into()))
    };
    processes.iter().filter_map(wanted).max().unwrap_or(1)
}

async fn start(hosted: &Hosted) -> Answer<()> {
    let id = format!("{ID_PREFIX}{}", number(&hosted.sandbox.processes().await?));
    let folder = hosted.workdir(&hosted.account(None).await?);
    let run = "import os; exec(os.environ.pop('INTERPRETER'))";
    let mut env = hosted.variables();
    env.push(("INTERPRETER".into(), include_str!("../guest/interpreter.py").into()));
    let script = Script {
        id: Some(id.parse().expect("letters and digits are an id")),
        argv: ["python3", "-c", run, &PORT.to_string(), &folder].map(String::from).into(),
        env,
    };
    script.run_until_ready(&hosted.sandbox).await.map_err(|Failure { kind, message }| {
        kind.because(format!("cannot start the interpreter ({message}); use a template with python3 and ipykernel"))
    })
}
