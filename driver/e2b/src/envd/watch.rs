//! Changes in a folder, as a stream or by polling.

use async_stream::try_stream;
use axum::response::Response;
use berth_client::{FileEvent, FileReport};
use serde::Deserialize;
use serde_json::{Value, json};

use super::entries;
use super::files::{locate, stat_if_present};
use super::rpc::{self, Call};
use crate::error::{Answer, Kind};
use crate::front::Front;
use crate::hosted::Hosted;
use crate::watchers::Watch;

/// In one answer to a poll. The rest wait in the guest.
const MOST_EVENTS: usize = 4096;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Request {
    path: String,
    recursive: bool,
    include_entry: bool,
    /// berth refuses to watch no kind of mount.
    #[serde(rename = "allowNetworkMounts")]
    _allow_network_mounts: bool,
}

async fn begin(hosted: &Hosted, call: &Call, request: Request) -> Answer<Watch> {
    let (files, folder) = locate(hosted, call, &request.path).await?;
    let changes = files.watch(&folder, request.recursive).await?;
    Ok(Watch {
        changes,
        folder,
        files: request.include_entry.then_some(files),
        unanswered: 0,
        events: Vec::new(),
        failure: None,
    })
}

/// `None` once the watch has caught up.
async fn event(watch: &mut Watch, report: Option<FileReport>) -> Answer<Option<Value>> {
    let (change, name) = match report {
        Some(FileReport::Event(change, name)) => (change, name),
        Some(FileReport::CaughtUp) => return Ok(None),
        Some(FileReport::Overflow) => {
            return Err(
                Kind::Exhausted.because("changes came faster than they were read, and some are lost; list the folder")
            );
        }
        Some(FileReport::Entry(_)) | None => return Err(Kind::Internal.because("the watch has ended; start another")),
    };
    let (kind, is_there) = match change {
        FileEvent::Created => ("EVENT_TYPE_CREATE", true),
        FileEvent::Written => ("EVENT_TYPE_WRITE", true),
        FileEvent::Attributes => ("EVENT_TYPE_CHMOD", true),
        FileEvent::Removed => ("EVENT_TYPE_REMOVE", false),
        FileEvent::Renamed => ("EVENT_TYPE_RENAME", false),
    };
    let mut event = json!({"name": name, "type": kind});
    if let Some(files) = watch.files.as_ref().filter(|_| is_there)
        && let Some(entry) = stat_if_present(files, &format!("{}/{name}", watch.folder)).await?
    {
        event["entry"] = entries::object(&entry);
    }
    Ok(Some(event))
}

pub async fn stream(hosted: &Hosted, call: &Call, request: Request) -> Answer<Response> {
    let mut watch = begin(hosted, call, request).await?;
    let keepalive = call.keepalive;
    Ok(rpc::respond(try_stream! {
        yield json!({"start": {}});
        loop {
            let Ok(report) = tokio::time::timeout(keepalive, watch.changes.next_report()).await else {
                yield json!({"keepalive": {}});
                continue;
            };
            if let Some(event) = event(&mut watch, report?).await? {
                yield json!({"filesystem": event});
            }
        }
    }))
}

pub async fn create(front: &Front, hosted: &Hosted, call: &Call, request: Request) -> Answer<Value> {
    let watch = begin(hosted, call, request).await?;
    Ok(json!({"watcherId": front.watchers.add(front.client(), &hosted.sandbox, watch)?}))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Watcher {
    watcher_id: String,
}

/// Every change that was made before this call, and has not been told of.
pub async fn poll(front: &Front, hosted: &Hosted, Watcher { watcher_id }: Watcher) -> Answer<Value> {
    let watch = front.watchers.get(&hosted.sandbox, &watcher_id)?;
    let mut watch = watch.lock().await;
    if let Some(failure) = watch.failure.take() {
        return Err(failure);
    }
    match catch_up(&mut watch).await {
        Err(failure) if watch.events.is_empty() => return Err(failure),
        outcome => watch.failure = outcome.err(),
    }
    Ok(json!({"events": std::mem::take(&mut watch.events)}))
}

async fn catch_up(watch: &mut Watch) -> Answer<()> {
    watch.changes.ask_to_catch_up().await;
    watch.unanswered += 1;
    while watch.unanswered > 0 && watch.events.len() < MOST_EVENTS {
        let report = watch.changes.next_report().await?;
        match event(watch, report).await? {
            Some(event) => watch.events.push(event),
            None => watch.unanswered -= 1,
        }
    }
    Ok(())
}

pub fn remove(front: &Front, hosted: &Hosted, Watcher { watcher_id }: Watcher) -> Answer<Value> {
    front.watchers.remove(&hosted.sandbox, &watcher_id).map(|()| json!({}))
}
