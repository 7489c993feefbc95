//! Snapshots and forks.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use berth_client::{Name, Options, random};
use serde::Deserialize;
use serde_json::{Value, json};

use super::create::random_id;
use super::describe;
use super::lifetime::{DEFAULT_TIMEOUT, done, needs_kvm, running_info};
use super::page::{self, Item, Order};
use super::templates::{Saved, find_snapshot, is_operators_name};
use crate::error::{Answer, Kind};
use crate::facts;
use crate::front::Front;
use crate::hosted::{Hosted, TIME_TO_START, ttl};

const MOST_FORKS: usize = 100;
const OF_FILES: &str = "the newest Python SDK's create_snapshot(mode=\"filesystem\")";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    count: Option<usize>,
    timeout: Option<u32>,
}

/// It makes all of the copies, or none.
pub async fn fork(front: &Front, hosted: &Hosted, request: Fork) -> Answer<Response> {
    let client = front.client();
    let (count, timeout) = (request.count.unwrap_or(1), request.timeout.unwrap_or(DEFAULT_TIMEOUT));
    if !(1..=MOST_FORKS).contains(&count) {
        return Err(Kind::Invalid.because(format!("a fork makes 1 to {MOST_FORKS} copies; change `count`")));
    }
    needs_kvm(running_info(front, hosted).await?.engine, "fork", OF_FILES)?;
    front.gate.permits.check_options(client, &Options { ports: Vec::new(), ..hosted.options.clone() })?;
    let ids: Vec<Name> = std::iter::repeat_with(random_id).take(count).collect();
    let places = ids.iter().map(|id| front.gate.admission.admit(id, hosted.options.shape()));
    let _places = places.collect::<Result<Vec<_>, _>>()?;
    client.fork_with(&hosted.sandbox, &ids, &|options| options.expiry.ttl = Some(ttl(timeout) + TIME_TO_START)).await?;

    let mut results = Vec::new();
    for id in ids {
        results.push(match start_timeout(front, &id, timeout).await {
            Ok(copy) => json!({"sandbox": describe::connection(front, &copy)}),
            Err(failure) => json!({"error": failure.for_control().plain_object()}),
        });
    }
    Ok((StatusCode::CREATED, Json(results)).into_response())
}

async fn start_timeout(front: &Front, id: &Name, seconds: u32) -> Answer<Hosted> {
    let copy = Hosted::find(front.client(), &id.to_string())?;
    copy.set_timeout(front.client(), seconds).await.map(|()| copy)
}

fn is_e2bs(saved: &Saved) -> bool {
    saved.spec.options.labels.contains_key(facts::TEMPLATE)
}

fn object(name: &Name) -> Value {
    json!({"snapshotID": name, "names": [name]})
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
}

/// One that has the name already gives way, as in E2B.
pub async fn take(front: &Front, hosted: &Hosted, request: NewSnapshot) -> Answer<Response> {
    let client = front.client();
    let name = request.name.unwrap_or_else(|| format!("e2b-{}", random::hex::<10>()));
    let name: Name = name.parse().map_err(|error| Kind::Invalid.because(format!("the snapshot's name: {error}")))?;
    // It would take the place of that template for every caller.
    let is_template = is_operators_name(client, &name.to_string());
    if is_template || find_snapshot(client, &name.to_string())?.is_some_and(|saved| !is_e2bs(&saved)) {
        return Err(Kind::Conflict.because(format!("the name {name} is taken on this host; choose another")));
    }
    let disk_only = request.memory == Some(false);
    if !disk_only {
        needs_kvm(running_info(front, hosted).await?.engine, "snapshot", OF_FILES)?;
    }
    client.snapshot_over(&hosted.sandbox, &name, disk_only).await?;
    Ok((StatusCode::CREATED, Json(object(&name))).into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Query {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

pub fn list(front: &Front, query: Query) -> Answer<Response> {
    let mut items = Vec::new();
    for snapshot in front.client().snapshots()? {
        let name = snapshot.name.to_string();
        let matches = query.sandbox.as_ref().is_none_or(|id| *id == snapshot.sandbox.to_string())
            && query.name.as_ref().is_none_or(|wanted| *wanted == name);
        if matches && find_snapshot(front.client(), &name)?.is_some_and(|saved| is_e2bs(&saved)) {
            items.push(Item::new(&snapshot.created_at, &name, object(&snapshot.name)));
        }
    }
    page::respond(items, Order::Desc, query.limit, query.next_token.as_deref())
}

pub fn remove(front: &Front, id: &str) -> Answer<Response> {
    let saved = find_snapshot(front.client(), id)?.filter(is_e2bs);
    let saved = saved.ok_or_else(|| Kind::NotFound.because(format!("there is no snapshot {id:?}; list them")))?;
    front.client().remove_snapshot(&saved.name)?;
    done()
}
