//! A sandbox's life.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use berth_client::image::{Silent, Source};
use berth_client::{Changes, Client, Code, Creation, Name, Result, SandboxInfo, Transport, check_options};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use crate::server::access::Caller;
use crate::server::error::Answer;
use crate::server::extract::{Fields, Query, SandboxName, Target, parse};
use crate::server::idempotency::Attempt;
use crate::server::state::Api;
use crate::server::wire::objects::Sandbox;
use crate::server::wire::options::{self, NewSandbox, Update};

const DEFAULT_GRACE: f64 = 10.0;

pub async fn describe(client: &Client, name: &Name) -> Answer<Json<Sandbox>> {
    Ok(Json(client.info(name).await?.into()))
}

/// Makes a sandbox, and answers once it runs
#[utoipa::path(post, path = "/v1/sandboxes", request_body = NewSandbox, responses(
    (status = 201, description = "The new sandbox", body = Sandbox),
    (status = 200, description = "The one that the same request has made before", body = Sandbox),
))]
pub async fn create_sandbox(
    State(api): State<Api>,
    caller: Caller,
    Extension(attempt): Extension<Attempt>,
    Fields(new): Fields<NewSandbox>,
) -> Answer<(StatusCode, Json<Sandbox>)> {
    let client = &api.client.leasing(options::lease(new.lease)?);
    let permits = caller.is_remote().then_some(&api.permits);
    let source: Source = parse("image", &new.image)?;
    let mut pull = new.pull.into();
    let creation = Creation { origin: Some(attempt.request.clone()), refuses_links: true };
    let mut options = new.options(client.options(), permits)?;
    let name = options.name.get_or_insert(attempt.new_name()?).clone();
    if let Some(permits) = permits {
        permits.check_options(client, &options)?;
        pull = permits.check_image(client, &source, pull)?;
    }
    check_options(&options)?;
    options.check_new_secrets()?;
    if client.created_earlier(&name, &creation).await?.is_some() {
        return Ok((StatusCode::OK, describe(client, &name).await?));
    }
    let _place = api.admission.admit(&name, options.shape())?;
    let image = client.image_for(&options, &source, pull, &Silent)?;
    client.create_with(&image, options, &creation).await?;
    Ok((StatusCode::CREATED, describe(client, &name).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Filter {
    /// `KEY` or `KEY=VALUE`.
    #[serde(default)]
    label: Vec<String>,
}

fn has_label(info: &SandboxInfo, label: &str) -> bool {
    match label.split_once('=') {
        Some((key, value)) => info.labels.get(key).is_some_and(|own| own == value),
        None => info.labels.contains_key(label),
    }
}

/// Lists the sandboxes that have all of the labels
#[utoipa::path(get, path = "/v1/sandboxes", params(Filter), responses((status = 200, description = "By name", body = Vec<Sandbox>)))]
pub async fn list_sandboxes(State(api): State<Api>, Query(filter): Query<Filter>) -> Answer<Json<Vec<Sandbox>>> {
    let mut found = Vec::new();
    for info in api.client.list().await? {
        match info {
            Ok(info) if filter.label.iter().all(|label| has_label(&info, label)) => found.push(info.into()),
            Ok(_) => {}
            Err(error) => tracing::warn!(%error, "left a sandbox out of a list"),
        }
    }
    Ok(Json(found))
}

/// Describes a sandbox. `running` means that its agent has just answered
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}", responses((status = 200, description = "The sandbox", body = Sandbox)))]
pub async fn get_sandbox(target: Target) -> Answer<Json<Sandbox>> {
    describe(&target.api.client, target.name()).await
}

/// Changes a sandbox's options: all that are given, or none
#[utoipa::path(patch, path = "/v1/sandboxes/{sandbox}", request_body = Option<Update>, responses((status = 200, description = "The sandbox", body = Sandbox)))]
pub async fn update_sandbox(
    target: Target,
    Extension(attempt): Extension<Attempt>,
    Fields(update): Fields<Update>,
) -> Answer<Json<Sandbox>> {
    let client = &target.api.client;
    let permits = target.caller.is_remote().then_some(&target.api.permits);
    let mut changes = update.changes(permits)?;
    permits.iter().try_for_each(|permits| permits.check_changes(&changes))?;
    if attempt.was_begun {
        drop_finished_removals(client, target.name(), &mut changes)?;
    }
    let reshapes = changes.cpus.is_some() || changes.memory.is_some();
    let _shapes = if reshapes { target.api.admission.free_shapes().await } else { None };
    attempt.begin()?;
    client.update(target.name(), changes).await?;
    describe(client, target.name()).await
}

fn drop_finished_removals(client: &Client, name: &Name, changes: &mut Changes) -> Result {
    let options = client.home().sandbox(name).spec()?.options;
    let is_published =
        |guest, transport| options.ports.iter().any(|port| (port.guest, port.transport) == (guest, transport));
    changes.unlabel.retain(|key| options.labels.contains_key(key));
    changes.remove_secrets.retain(|name| options.secrets.iter().any(|secret| secret.name == *name));
    changes.unpublish.retain(|guest| is_published(*guest, Transport::Tcp));
    changes.unpublish_udp.retain(|guest| is_published(*guest, Transport::Udp));
    Ok(())
}

/// Removes a sandbox and all its files. One that runs is killed
#[utoipa::path(delete, path = "/v1/sandboxes/{sandbox}", responses((status = 204, description = "It is gone")))]
pub async fn remove_sandbox(
    State(api): State<Api>,
    SandboxName(name): SandboxName,
    Extension(attempt): Extension<Attempt>,
    target: Answer<Target>,
) -> Answer<StatusCode> {
    let found = match target {
        Err(failure) if failure.0.code() != Code::Damaged => Err(failure.0),
        _ => Ok(()),
    };
    if attempt.begin_removal(found)?.is_some() {
        api.client.remove(&name, true).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Boots a sandbox that has stopped, or wakes one that is suspended
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/start", responses((status = 200, description = "The sandbox", body = Sandbox)))]
pub async fn start_sandbox(target: Target) -> Answer<Json<Sandbox>> {
    let _place = target.api.admission.admit_again(target.name()).await?;
    target.api.client.start(target.name()).await?;
    describe(&target.api.client, target.name()).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Stop {
    /// Seconds for its processes to end, 10 by default.
    grace: Option<f64>,
}

/// Ends a sandbox's processes, and flushes its disk
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/stop", params(Stop), responses((status = 200, description = "The sandbox", body = Sandbox)))]
pub async fn stop_sandbox(target: Target, Query(stop): Query<Stop>) -> Answer<Json<Sandbox>> {
    let grace = options::patience("grace", stop.grace.unwrap_or(DEFAULT_GRACE))?;
    target.api.client.stop(target.name(), grace).await?;
    describe(&target.api.client, target.name()).await
}

/// Saves a sandbox's memory beside its disk, and frees the host's
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/suspend", responses((status = 200, description = "The sandbox", body = Sandbox)))]
pub async fn suspend_sandbox(target: Target) -> Answer<Json<Sandbox>> {
    target.sandbox.suspend().await?;
    describe(&target.api.client, target.name()).await
}

/// Stops a sandbox's CPUs
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/pause", responses((status = 200, description = "The sandbox", body = Sandbox)))]
pub async fn pause_sandbox(target: Target) -> Answer<Json<Sandbox>> {
    target.sandbox.pause().await?;
    describe(&target.api.client, target.name()).await
}

/// Lets a paused or a suspended sandbox go on
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/resume", responses((status = 200, description = "The sandbox", body = Sandbox)))]
pub async fn resume_sandbox(target: Target) -> Answer<Json<Sandbox>> {
    let _place = target.api.admission.admit_again(target.name()).await?;
    target.api.client.resume_or_wake(target.name()).await?;
    describe(&target.api.client, target.name()).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Lease {
    seconds: f64,
}

/// Has a sandbox remove itself, unless this comes again in time
#[utoipa::path(put, path = "/v1/sandboxes/{sandbox}/lease", request_body = Lease, responses((status = 204, description = "It counts from now")))]
pub async fn renew_lease(target: Target, Fields(lease): Fields<Lease>) -> Answer<StatusCode> {
    target.api.client.lease(target.name(), options::lease(Some(lease.seconds))?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Lets a sandbox stay
#[utoipa::path(delete, path = "/v1/sandboxes/{sandbox}/lease", responses((status = 204, description = "It has no lease")))]
pub async fn end_lease(target: Target) -> Answer<StatusCode> {
    target.api.client.lease(target.name(), None).await?;
    Ok(StatusCode::NO_CONTENT)
}
