//! Every route of a guest's port 49983.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use berth_client::State;
use serde_json::Value;

use super::rpc::{self, Call, Messages};
use super::{files, input, processes, signature, transfer, watch};
use crate::error::{Answer, Failure, Kind};
use crate::front::Front;
use crate::hosted::Hosted;
use crate::request::{self, json, query};

pub const PORT: u16 = 49983;
const STREAMS: [&str; 4] = [
    "/process.Process/Start",
    "/process.Process/Connect",
    "/process.Process/StreamInput",
    "/filesystem.Filesystem/WatchDir",
];

/// Only a signed URL may lack the id.
pub async fn serve(front: &Arc<Front>, id: Option<&str>, request: Request) -> Response {
    let (parts, body) = request.into_parts();
    match (id, parts.uri.path()) {
        (None, _) | (_, "/files") => transfer(front, id, &parts, body).await.unwrap_or_else(Failure::plain),
        (Some(id), "/health") => health(front, id, &parts.headers).await.unwrap_or_else(Failure::plain),
        (Some(id), path) if STREAMS.contains(&path) => {
            stream(front, id, &parts, body).await.unwrap_or_else(rpc::refuse)
        }
        (Some(id), _) => match unary(front, id, &parts, body).await {
            Ok(answer) => Json(answer).into_response(),
            Err(failure) => failure.rpc(),
        },
    }
}

async fn admit(front: &Arc<Front>, id: &str, headers: &HeaderMap) -> Answer<Hosted> {
    let hosted = Hosted::find(front.client(), id)?;
    if hosted.facts.settings.secure && !hosted.has_access_token(front, headers) {
        return Err(Kind::Unauthenticated.because("the sandbox's token is missing or wrong; connect to it again"));
    }
    hosted.running(front).await
}

/// A 502 would tell the SDK that the sandbox has ended.
async fn health(front: &Arc<Front>, id: &str, headers: &HeaderMap) -> Answer<Response> {
    let info = admit(front, id, headers).await?.info(front.client()).await?;
    match info.state {
        State::Running => Ok(StatusCode::NO_CONTENT.into_response()),
        State::Starting | State::Unresponsive => {
            Err(Kind::Busy.because(format!("the sandbox is {}; try again", info.state)))
        }
        state => Err(crate::error::gone(format!("it is {state}"))),
    }
}

async fn transfer(front: &Arc<Front>, id: Option<&str>, parts: &Parts, body: Body) -> Answer<Response> {
    let operation = match parts.method {
        Method::GET | Method::HEAD => signature::READ,
        Method::POST => signature::WRITE,
        _ => return Err(Kind::Invalid.because("/files takes GET and POST; use one of them")),
    };
    let query: signature::Query = query(&parts.uri)?;
    let hosted = match id {
        Some(id) if query.signature.is_none() => admit(front, id, &parts.headers).await?,
        _ => signature::signer(front, id, &query, operation).await?.running(front).await?,
    };
    let account = hosted.account(query.username.as_deref()).await?;
    if operation == signature::READ {
        transfer::download(&hosted, &account, query.path.as_deref()).await
    } else {
        transfer::upload(&hosted, &account, query.path.as_deref(), &parts.headers, body).await
    }
}

async fn stream(front: &Arc<Front>, id: &str, parts: &Parts, body: Body) -> Answer<Response> {
    let hosted = admit(front, id, &parts.headers).await?;
    let call = Call::read(&parts.headers)?;
    let messages = Messages::new(body);
    match parts.uri.path() {
        "/process.Process/Start" => processes::start(front, &hosted, &call, messages.only().await?).await,
        "/process.Process/Connect" => processes::connect(front, &hosted, &call, messages.only().await?).await,
        "/process.Process/StreamInput" => input::stream(front, &hosted, messages).await,
        _ => watch::stream(&hosted, &call, messages.only().await?).await,
    }
}

async fn unary(front: &Arc<Front>, id: &str, parts: &Parts, body: Body) -> Answer<Value> {
    let hosted = &admit(front, id, &parts.headers).await?;
    let call = &Call::read(&parts.headers)?;
    let body = &request::whole(body).await?;
    match parts.uri.path() {
        "/process.Process/List" => processes::list(front, hosted).await,
        "/process.Process/SendSignal" => input::signal(hosted, json(body)?).await,
        "/process.Process/SendInput" => input::send(front, hosted, json(body)?).await,
        "/process.Process/CloseStdin" => input::close(front, hosted, json(body)?).await,
        "/process.Process/Update" => input::resize(hosted, json(body)?).await,
        "/filesystem.Filesystem/Stat" => files::stat(hosted, call, json(body)?).await,
        "/filesystem.Filesystem/MakeDir" => files::make_folder(hosted, call, json(body)?).await,
        "/filesystem.Filesystem/Move" => files::rename(hosted, call, json(body)?).await,
        "/filesystem.Filesystem/ListDir" => files::list(hosted, call, json(body)?).await,
        "/filesystem.Filesystem/Remove" => files::remove(hosted, call, json(body)?).await,
        "/filesystem.Filesystem/CreateWatcher" => watch::create(front, hosted, call, json(body)?).await,
        "/filesystem.Filesystem/GetWatcherEvents" => watch::poll(front, hosted, json(body)?).await,
        "/filesystem.Filesystem/RemoveWatcher" => watch::remove(front, hosted, json(body)?),
        path => {
            Err(Kind::Invalid.because(format!("berth does not serve {path}; its manual lists what it serves of E2B")))
        }
    }
}
