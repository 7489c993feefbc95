//! Forks, snapshots and commits.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use berth_client::image::Reference;
use berth_client::{Client, Code, Error, Name, Options, Result, SnapshotInfo};
use serde::Deserialize;
use utoipa::ToSchema;

use super::sandboxes::describe;
use crate::server::access::Caller;
use crate::server::error::Answer;
use crate::server::extract::{Fields, Segment, Target, parse};
use crate::server::idempotency::Attempt;
use crate::server::state::Api;
use crate::server::wire::objects::{Image, Sandbox, Snapshot, all};
use crate::server::wire::options;

/// A sandbox that is to be made from another.
struct NewCopy {
    name: Option<String>,
    lease: Option<f64>,
    /// The original's.
    options: Options,
}

impl NewCopy {
    async fn make<F: Future<Output = Result>>(
        self,
        api: &Api,
        caller: Caller,
        attempt: &Attempt,
        make: impl FnOnce(Client, Name) -> F,
    ) -> Answer<(StatusCode, Json<Sandbox>)> {
        let client = &api.client;
        let name = self.name.map_or_else(|| attempt.new_name(), |name| parse("name", &name))?;
        let lease = options::lease(self.lease)?;
        if caller.is_remote() {
            // A copy publishes no port.
            api.permits.check_options(client, &Options { ports: Vec::new(), ..self.options.clone() })?;
        }
        let _place = api.admission.admit(&name, self.options.shape())?;
        if attempt.was_begun && client.open(&name).is_ok_and(|unfinished| unfinished.generation() == 0) {
            client.remove(&name, true).await?;
        }
        if attempt.begin_making(&name, client.open(&name).is_ok())? {
            make(client.leasing(lease), name.clone()).await?;
        }
        Ok((StatusCode::CREATED, describe(client, &name).await?))
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    name: Option<String>,
    /// The copy boots on a copy of the disk, and has none of the processes.
    #[serde(default)]
    disk_only: bool,
    /// Seconds.
    lease: Option<f64>,
}

/// Makes a copy of a sandbox, in which its processes go on
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/fork", request_body = Option<Fork>, responses((status = 201, description = "The copy", body = Sandbox)))]
pub async fn fork_sandbox(
    target: Target,
    Extension(attempt): Extension<Attempt>,
    Fields(Fork { name, disk_only, lease }): Fields<Fork>,
) -> Answer<(StatusCode, Json<Sandbox>)> {
    let Target { api, caller, sandbox } = &target;
    let _shapes = api.admission.fix_shapes().await;
    let spec = api.client.home().sandbox(sandbox.name()).spec()?;
    let options = if disk_only { spec.at_next_boot().options } else { spec.options };
    let fork = |client: Client, name| async move {
        let forks = if disk_only {
            client.fork_disk(sandbox.name(), &[name]).await
        } else {
            client.fork(sandbox, &[name]).await
        };
        forks.map(drop)
    };
    NewCopy { name, lease, options }.make(api, *caller, &attempt, fork).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSnapshot {
    name: String,
    /// It has no memory, so a restore boots from it.
    #[serde(default)]
    disk_only: bool,
}

fn find_snapshot(api: &Api, name: &Name) -> Result<SnapshotInfo> {
    let found = api.client.snapshots()?.into_iter().find(|snapshot| snapshot.name == *name);
    found.ok_or_else(|| Error::NoSuchSnapshot(name.clone()))
}

/// Saves a sandbox, which goes on
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/snapshot", request_body = NewSnapshot, responses((status = 201, description = "The snapshot", body = Snapshot)))]
pub async fn take_snapshot(
    Target { api, sandbox, .. }: Target,
    Extension(attempt): Extension<Attempt>,
    Fields(new): Fields<NewSnapshot>,
) -> Answer<(StatusCode, Json<Snapshot>)> {
    let name = parse("name", &new.name)?;
    if attempt.begin_making(&name, api.client.home().snapshots().exists(&name)?)? {
        if new.disk_only {
            api.client.snapshot_disk(sandbox.name(), &name).await?;
        } else {
            api.client.snapshot(&sandbox, &name).await?;
        }
    }
    Ok((StatusCode::CREATED, Json(find_snapshot(&api, &name)?.into())))
}

/// Lists the snapshots
#[utoipa::path(get, path = "/v1/snapshots", responses((status = 200, description = "The snapshots", body = Vec<Snapshot>)))]
pub async fn list_snapshots(State(api): State<Api>) -> Answer<Json<Vec<Snapshot>>> {
    Ok(all(api.client.snapshots()?))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Restore {
    /// One that no sandbox has.
    name: Option<String>,
    /// Seconds.
    lease: Option<f64>,
}

/// Makes a new sandbox of a snapshot
#[utoipa::path(post, path = "/v1/snapshots/{snapshot}/restore", request_body = Option<Restore>, responses((status = 201, description = "The new sandbox", body = Sandbox)))]
pub async fn restore_snapshot(
    State(api): State<Api>,
    caller: Caller,
    Segment(snapshot): Segment<Name>,
    Extension(attempt): Extension<Attempt>,
    Fields(Restore { name, lease }): Fields<Restore>,
) -> Answer<(StatusCode, Json<Sandbox>)> {
    let client = &api.client;
    let description = client.home().snapshots().open(&snapshot)?.description()?;
    let description =
        description.ok_or_else(|| Error::new(Code::Damaged, "the snapshot has no description; remove it"))?;
    if caller.is_remote() {
        api.permits.check_saved_secrets(client, &description.spec)?;
    }
    let options =
        if description.disk_only { description.spec.at_next_boot().options } else { description.spec.options };
    let restore = |client: Client, name| async move { client.restore(&snapshot, &name).await.map(drop) };
    NewCopy { name, lease, options }.make(&api, caller, &attempt, restore).await
}

/// Removes a snapshot. Sandboxes that were restored from it are not affected
#[utoipa::path(delete, path = "/v1/snapshots/{snapshot}", responses((status = 204, description = "It is gone")))]
pub async fn remove_snapshot(
    State(api): State<Api>,
    Segment(name): Segment<Name>,
    Extension(attempt): Extension<Attempt>,
) -> Answer<StatusCode> {
    if attempt.begin_removal(api.client.home().snapshots().open(&name))?.is_some() {
        api.client.remove_snapshot(&name)?;
    }
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Commit {
    /// A name such as `app:1`.
    image: String,
    /// Instructions of a Dockerfile, such as `ENV A=b`.
    #[serde(default)]
    changes: Vec<String>,
}

/// Stores a sandbox's files and configuration as an image
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/commit", request_body = Commit, responses((status = 201, description = "The image", body = Image)))]
pub async fn commit_sandbox(
    Target { api, sandbox, .. }: Target,
    Fields(commit): Fields<Commit>,
) -> Answer<(StatusCode, Json<Image>)> {
    let reference = Reference::new_name(&commit.image)?;
    // One that does not run is booted for it.
    let _place = api.admission.admit_again(sandbox.name()).await?;
    let client = api.client.clone();
    let image = api.threads.run(async move || client.commit(sandbox.name(), &reference, &commit.changes, |_| {}).await);
    Ok((StatusCode::CREATED, Json(image.await?.record.into())))
}
