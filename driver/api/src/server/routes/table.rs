//! Every route, and what each request passes through first.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use berth_client::{Code, Error, Result};
use serde_json::{Value, json};
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{copies, files, images, output, processes, records, sandboxes, tunnels, volumes};
use crate::server::access::Caller;
use crate::server::error::{ErrorBody, Failure};
use crate::server::idempotency;
use crate::server::openapi::{self, Operation, Operations};
use crate::server::state::Api;

#[derive(OpenApi)]
#[openapi(info(title = "berth"), components(schemas(ErrorBody)))]
struct Head;

/// The changes that take an idempotency key.
fn keyed() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(sandboxes::create_sandbox))
        .routes(routes!(sandboxes::update_sandbox, sandboxes::remove_sandbox))
        .routes(routes!(sandboxes::start_sandbox))
        .routes(routes!(sandboxes::stop_sandbox))
        .routes(routes!(sandboxes::suspend_sandbox))
        .routes(routes!(sandboxes::pause_sandbox))
        .routes(routes!(sandboxes::resume_sandbox))
        .routes(routes!(copies::fork_sandbox))
        .routes(routes!(copies::take_snapshot))
        .routes(routes!(copies::restore_snapshot))
        .routes(routes!(copies::remove_snapshot))
        .routes(routes!(copies::commit_sandbox))
        .routes(routes!(processes::signal_process))
        .routes(routes!(processes::remove_process))
        .routes(routes!(files::move_file))
        .routes(routes!(files::remove_file))
        .routes(routes!(images::remove_image))
        .routes(routes!(volumes::create_volume, volumes::remove_volume))
}

/// Those that change nothing, or are safe to repeat as they are.
fn others() -> OpenApiRouter<Api> {
    OpenApiRouter::with_openapi(Head::openapi())
        .routes(routes!(records::get_info))
        .routes(routes!(records::get_metrics))
        .routes(routes!(records::get_stats))
        .routes(routes!(records::list_channels))
        .routes(routes!(records::list_events))
        .routes(routes!(sandboxes::list_sandboxes))
        .routes(routes!(sandboxes::get_sandbox))
        .routes(routes!(sandboxes::renew_lease, sandboxes::end_lease))
        .routes(routes!(copies::list_snapshots))
        .routes(routes!(processes::start_process, processes::list_processes))
        .routes(routes!(processes::run_process))
        .routes(routes!(processes::get_process))
        .routes(routes!(processes::write_input))
        .routes(routes!(processes::resize_terminal))
        .routes(routes!(processes::wait_for_process))
        .routes(routes!(output::read_output))
        .routes(routes!(files::read_file, files::write_file))
        .routes(routes!(files::stat_file))
        .routes(routes!(files::list_files))
        .routes(routes!(files::make_folder))
        .routes(routes!(files::watch_files))
        .routes(routes!(files::read_tree, files::write_tree))
        .routes(routes!(tunnels::open_tunnel))
        .routes(routes!(images::list_images))
        .routes(routes!(images::pull_image))
        .routes(routes!(volumes::list_volumes))
        .routes(routes!(volumes::get_volume))
}

fn split(keyed: OpenApiRouter<Api>) -> (Router<Api>, Value) {
    let keyed_operations = openapi::operations(json!(keyed.get_openapi()));
    let (router, document) = others().merge(keyed).split_for_parts();
    (router, openapi::complete(json!(document), &keyed_operations))
}

pub fn document() -> Value {
    split(keyed()).1
}

pub fn router(api: Api) -> Router {
    let (router, document) = split(keyed().route_layer(from_fn_with_state(api.clone(), idempotency::once)));
    let checkpoint = Arc::new(Checkpoint { api: api.clone(), operations: openapi::operations(document.clone()) });
    router
        .route("/v1/openapi.json", get(async move || Json(document)))
        .method_not_allowed_fallback(async || (StatusCode::METHOD_NOT_ALLOWED, no_such_route()))
        .fallback(async || no_such_route())
        .layer(from_fn_with_state(checkpoint, admit))
        .with_state(api)
}

fn no_such_route() -> Failure {
    Error::new(Code::NoSuchRoute, "there is no such route; GET /v1/openapi.json lists them").into()
}

struct Checkpoint {
    api: Api,
    operations: Operations,
}

async fn admit(State(checkpoint): State<Arc<Checkpoint>>, request: Request, next: Next) -> Response {
    let methods = request.extensions().get().and_then(|path: &MatchedPath| checkpoint.operations.get(path.as_str()));
    let operation = methods.and_then(|methods| methods.get(request.method().as_str()));
    let response = match check(&request, operation) {
        Ok(()) => next.run(request).await,
        Err(error) => Failure(error).into_response(),
    };
    checkpoint.api.metrics.count(operation.map_or("other", |operation| &operation.id), response.status().as_u16());
    response
}

fn check(request: &Request, operation: Option<&Operation>) -> Result {
    let caller: &Caller =
        request.extensions().get().ok_or(Error::new(Code::Unauthenticated, "the caller is unknown"))?;
    caller.check(request.headers())?;
    let (Some(operation), Some(query)) = (operation, request.uri().query()) else { return Ok(()) };
    let given: HashMap<String, Vec<String>> = serde_html_form::from_str(query).map_err(Error::invalid)?;
    match given.keys().find(|name| !operation.parameters.contains(name)) {
        Some(name) => {
            Err(Error::invalid(format!("there is no parameter {name:?}; this route has {:?}", operation.parameters)))
        }
        None => Ok(()),
    }
}
