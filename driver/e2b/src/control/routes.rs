//! Every route of the control API.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::Method;
use axum::http::request::Parts;
use axum::response::Response;
use berth_serving::is_same_secret;

use super::{create, lifetime, list, metrics, network, snapshots};
use crate::error::{Answer, Kind};
use crate::front::Front;
use crate::hosted::Hosted;
use crate::request::{self, json, query};

/// A change is made to its end, even if its caller leaves.
pub async fn serve(front: Arc<Front>, request: Request) -> Answer<Response> {
    let (parts, body) = request.into_parts();
    if !parts.headers.get("x-api-key").is_some_and(|guess| is_same_secret(&front.api_key(), guess.as_bytes())) {
        let why = "the key is missing or wrong; set E2B_API_KEY to the one that `berth api --e2b` has printed";
        return Err(Kind::Unauthenticated.because(why));
    }
    let body = request::whole(body).await?;
    let gate = front.gate.clone();
    gate.threads.run(async move || Ok(route(&front, &parts, &body).await)).await?
}

async fn route(front: &Front, parts: &Parts, body: &[u8]) -> Answer<Response> {
    let path = parts.uri.path();
    let segments: Vec<&str> = path.strip_prefix("/v2").unwrap_or(path).split('/').skip(1).collect();
    match (&parts.method, &segments[..]) {
        (&Method::POST, ["sandboxes"]) => {
            create::create(front, json(body)?, create::new_id(front, &parts.headers, body)).await
        }
        (&Method::GET, ["sandboxes"]) => list::list(front, query(&parts.uri)?).await,
        (_, ["sandboxes", id, action @ ..]) => route_to_sandbox(front, id, action, parts, body).await,
        (&Method::GET, ["snapshots"]) => snapshots::list(front, query(&parts.uri)?),
        (&Method::DELETE, ["templates", id]) => snapshots::remove(front, &request::unescape(id)),
        (_, ["templates", ..] | ["v3", "templates", ..]) => {
            Err(Kind::Invalid.because("berth does not build templates; use an image, a snapshot, or `berth commit`"))
        }
        _ => no_such_route(parts),
    }
}

async fn route_to_sandbox(front: &Front, id: &str, action: &[&str], parts: &Parts, body: &[u8]) -> Answer<Response> {
    let waits_for_others = !matches!(parts.method, Method::GET | Method::DELETE);
    let sandbox = Hosted::find(front.client(), id)?.sandbox;
    let _turn = if waits_for_others { Some(front.turns.take(sandbox.id()).await) } else { None };
    // It may have changed during the wait.
    let hosted = &Hosted::find(front.client(), id)?;
    match (&parts.method, action) {
        (&Method::GET, []) => list::get(front, hosted).await,
        (&Method::DELETE, []) => lifetime::kill(front, hosted).await,
        (&Method::POST, ["connect"]) => lifetime::connect(front, hosted, json(body)?).await,
        (&Method::POST, ["timeout"]) => lifetime::set_timeout(front, hosted, json(body)?).await,
        (&Method::POST, ["pause"]) => lifetime::pause(front, hosted, json(body)?).await,
        (&Method::POST, ["fork"]) => snapshots::fork(front, hosted, json(body)?).await,
        (&Method::POST, ["snapshots"]) => snapshots::take(front, hosted, json(body)?).await,
        (&Method::PUT, ["network"]) => network::update(front, hosted, json(body)?).await,
        (&Method::GET, ["metrics"]) => metrics::get(front, hosted, query(&parts.uri)?).await,
        _ => no_such_route(parts),
    }
}

/// A 404 would be taken for a sandbox that is gone.
fn no_such_route(parts: &Parts) -> Answer<Response> {
    let (method, path) = (&parts.method, parts.uri.path());
    Err(Kind::Invalid.because(format!("berth does not serve {method} {path}; its manual lists what it serves of E2B")))
}
