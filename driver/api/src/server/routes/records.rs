//! What there is to know of the server and of a sandbox.

use async_stream::stream;
use axum::Json;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use berth_client::resolve_engine;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::{IntoParams, ToSchema};

use crate::server::error::{Answer, ErrorBody};
use crate::server::extract::{Query, Target};
use crate::server::state::Api;
use crate::server::streams::{self, JSON_LINES, KEEPALIVE};
use crate::server::wire::objects::{Channel, Stats, all};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[derive(Serialize, ToSchema)]
pub struct Info {
    version: &'static str,
    /// The one that a sandbox would get: `kvm` or `emulated`.
    engine: String,
}

/// Describes the server
#[utoipa::path(get, path = "/v1/info", responses((status = 200, description = "The server", body = Info)))]
pub async fn get_info(State(api): State<Api>) -> Answer<Json<Info>> {
    let (engine, _) = resolve_engine(api.client.host(), api.client.settings().engine)?;
    Ok(Json(Info { version: env!("CARGO_PKG_VERSION"), engine: engine.to_string() }))
}

/// Counts sandboxes and requests, for Prometheus
#[utoipa::path(get, path = "/metrics", responses((status = 200, description = "The counts", body = String, content_type = OPEN_METRICS)))]
pub async fn get_metrics(State(api): State<Api>) -> Answer<Response> {
    Ok(([(CONTENT_TYPE, OPEN_METRICS)], api.metrics.text(&api.client).await?).into_response())
}

/// Tells what a sandbox uses
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/stats", responses((status = 200, description = "Its use", body = Stats)))]
pub async fn get_stats(target: Target) -> Answer<Json<Stats>> {
    Ok(Json(target.sandbox.stats().await?.into()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Which {
    /// Also those that have closed, each with its reason.
    #[serde(default)]
    all: bool,
}

/// Lists a sandbox's channels
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/channels", params(Which), responses((status = 200, description = "Oldest first", body = Vec<Channel>)))]
pub async fn list_channels(target: Target, Query(which): Query<Which>) -> Answer<Json<Vec<Channel>>> {
    Ok(all(target.sandbox.channels(which.all).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Following {
    /// It goes on until the sandbox stops.
    #[serde(default)]
    follow: bool,
}

/// Reads a sandbox's event log. Each line has `event`, as in `berth events`, or is a `keepalive` or an `error`
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/events", params(Following), responses((status = 200, description = "Events", body = Object, content_type = JSON_LINES)))]
pub async fn list_events(target: Target, Query(Following { follow }): Query<Following>) -> Answer<Response> {
    let mut events = target.sandbox.events(follow).await?;
    Ok(streams::json_lines(stream! {
        loop {
            match tokio::time::timeout(KEEPALIVE, events.next()).await {
                Ok(Ok(Some(event))) => yield json!(event),
                Ok(Ok(None)) => break,
                Ok(Err(error)) => {
                    let mut line = json!(ErrorBody::from(&error));
                    line["event"] = "error".into();
                    yield line;
                    break;
                }
                Err(_) => yield json!({ "event": "keepalive" }),
            }
        }
    }))
}
