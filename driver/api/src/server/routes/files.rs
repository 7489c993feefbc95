//! A sandbox's files.

use async_stream::stream;
use axum::body::Body;
use axum::http::header::{CONTENT_TYPE, ETAG, IF_MATCH};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use berth_client::{Code, Error, FileEntry, FileEvent, FileReport, FileStream, Files, Result};
use serde::{Deserialize, Deserializer};
use utoipa::IntoParams;

use crate::server::error::Answer;
use crate::server::extract::{Query, Target};
use crate::server::idempotency::Attempt;
use crate::server::streams::{self, JSON_LINES, KEEPALIVE};
use crate::server::wire::events::WatchEvent;
use crate::server::wire::objects::{Entry, all};

const BYTES: &str = "application/octet-stream";
const TAR: &str = "application/x-tar";

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Place {
    /// It may be relative to the sandbox's working folder.
    #[param(example = "/etc/hostname")]
    path: String,
    /// Whose rights apply, if not those of the sandbox's own user.
    user: Option<String>,
}

impl Place {
    async fn files(&self, mut target: Target) -> Result<Files> {
        target.awake(|sandbox| async move { sandbox.files(self.user.clone()).await }).await
    }
}

/// A failure cuts the body off, so that it cannot pass for whole.
fn download(mut contents: FileStream) -> Body {
    Body::from_stream(stream! {
        while let Some(piece) = contents.next_bytes().await.transpose() {
            yield piece;
        }
    })
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Range {
    #[serde(default)]
    offset: u64,
    /// Without it, up to the end.
    length: Option<u64>,
}

fn version(entry: &FileEntry) -> String {
    format!("\"{:x}-{:x}-{:x}\"", entry.inode, entry.size, entry.modified_nanos)
}

/// Reads a regular file. With `If-Match`, that must still have this `ETag`
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/files/content", params(Place, Range), responses((status = 200, description = "Its bytes", content_type = BYTES)))]
pub async fn read_file(
    target: Target,
    Query(place): Query<Place>,
    Query(range): Query<Range>,
    headers: HeaderMap,
) -> Answer<Response> {
    let (entry, contents) = place.files(target).await?.read(&place.path, range.offset, range.length).await?;
    let version = version(&entry);
    if headers.get(IF_MATCH).is_some_and(|expected| expected != "*" && *expected != *version) {
        return Err(Error::new(Code::FileChanged, format!("{} has changed; read it from its start", entry.path)).into());
    }
    Ok(([(CONTENT_TYPE, BYTES), (ETAG, &version)], download(contents)).into_response())
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Mode {
    /// In decimal: 493 is `rwxr-xr-x`.
    #[serde(default, deserialize_with = "decimal")]
    mode: Option<u32>,
}

/// Whoever writes 0644 means octal.
fn decimal<'de, D: Deserializer<'de>>(field: D) -> Result<Option<u32>, D::Error> {
    let text = String::deserialize(field)?;
    match text.parse::<u32>() {
        Ok(mode) if mode.to_string() == text => Ok(Some(mode)),
        _ => Err(serde::de::Error::custom("it is a decimal number with no leading zero, such as 420 for 0o644")),
    }
}

/// Makes a file's parents, and replaces it once all of the body has arrived
#[utoipa::path(put, path = "/v1/sandboxes/{sandbox}/files/content", params(Place, Mode),
    request_body(content = Option<String>, content_type = BYTES),
    responses((status = 200, description = "The file", body = Entry)),
)]
pub async fn write_file(
    target: Target,
    Query(place): Query<Place>,
    Query(Mode { mode }): Query<Mode>,
    body: Body,
) -> Answer<Json<Entry>> {
    Ok(Json(place.files(target).await?.write(&place.path, mode, streams::reader(body)).await?.into()))
}

/// Describes a file. It does not follow a link at the path's end
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/files/stat", params(Place), responses((status = 200, description = "The file", body = Entry)))]
pub async fn stat_file(target: Target, Query(place): Query<Place>) -> Answer<Json<Entry>> {
    Ok(Json(place.files(target).await?.stat(&place.path).await?.into()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Depth {
    /// How many levels, 1 by default.
    #[param(value_type = Option<u32>, minimum = 1)]
    depth: Option<std::num::NonZeroU32>,
}

/// Lists a folder
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/files/list", params(Place, Depth), responses((status = 200, description = "By name, each folder before its contents", body = Vec<Entry>)))]
pub async fn list_files(
    target: Target,
    Query(place): Query<Place>,
    Query(Depth { depth }): Query<Depth>,
) -> Answer<Json<Vec<Entry>>> {
    Ok(all(place.files(target).await?.list(&place.path, depth.map_or(1, Into::into)).await?))
}

/// Makes a folder and its parents, unless it is there
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/files/folder", params(Place, Mode), responses((status = 200, description = "The folder", body = Entry)))]
pub async fn make_folder(
    target: Target,
    Query(place): Query<Place>,
    Query(Mode { mode }): Query<Mode>,
) -> Answer<Json<Entry>> {
    Ok(Json(place.files(target).await?.make_folder(&place.path, mode).await?.into()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Destination {
    /// Its new path. A file that is there is replaced.
    to: String,
}

/// Renames a file or a folder, and makes the new parents
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/files/move", params(Place, Destination), responses((status = 200, description = "What it has become", body = Entry)))]
pub async fn move_file(
    target: Target,
    Query(place): Query<Place>,
    Query(Destination { to }): Query<Destination>,
    Extension(attempt): Extension<Attempt>,
) -> Answer<Json<Entry>> {
    let files = place.files(target).await?;
    let moved = match attempt.begin_removal(files.stat(&place.path).await)? {
        Some(_) => files.rename(&place.path, &to).await?,
        None => files.stat(&to).await?,
    };
    Ok(Json(moved.into()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Recursion {
    /// Also all that is below it.
    #[serde(default)]
    recursive: bool,
}

/// Removes a file or a folder
#[utoipa::path(delete, path = "/v1/sandboxes/{sandbox}/files", params(Place, Recursion), responses((status = 204, description = "It is gone")))]
pub async fn remove_file(
    target: Target,
    Query(place): Query<Place>,
    Query(Recursion { recursive }): Query<Recursion>,
    Extension(attempt): Extension<Attempt>,
) -> Answer<StatusCode> {
    let files = place.files(target).await?;
    if attempt.begin_removal(files.stat(&place.path).await)?.is_some() {
        files.remove(&place.path, recursive).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

async fn next_change(watch: &mut FileStream) -> Result<WatchEvent> {
    let Ok(report) = tokio::time::timeout(KEEPALIVE, watch.next_report()).await else {
        return Ok(WatchEvent::Keepalive);
    };
    Ok(match report? {
        Some(FileReport::Event(FileEvent::Created, path)) => WatchEvent::Created { path },
        Some(FileReport::Event(FileEvent::Written, path)) => WatchEvent::Written { path },
        Some(FileReport::Event(FileEvent::Removed, path)) => WatchEvent::Removed { path },
        Some(FileReport::Event(FileEvent::Renamed, path)) => WatchEvent::Renamed { path },
        Some(FileReport::Event(FileEvent::Attributes, path)) => WatchEvent::Attributes { path },
        Some(FileReport::Overflow) => WatchEvent::Overflow,
        Some(FileReport::Entry(_) | FileReport::CaughtUp) | None => {
            return Err(Error::new(Code::GuestFailed, "the watch has ended; start another"));
        }
    })
}

/// Tells of each change in a folder from now on
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/files/watch", params(Place, Recursion), responses((status = 200, description = "Events", body = WatchEvent, content_type = JSON_LINES)))]
pub async fn watch_files(
    target: Target,
    Query(place): Query<Place>,
    Query(Recursion { recursive }): Query<Recursion>,
) -> Answer<Response> {
    let mut watch = place.files(target).await?.watch(&place.path, recursive).await?;
    Ok(streams::json_lines(stream! {
        yield WatchEvent::Watching;
        let error = loop {
            match next_change(&mut watch).await {
                Ok(event) => yield event,
                Err(error) => break error,
            }
        };
        yield WatchEvent::Error((&error).into());
    }))
}

/// Packs a file or a folder. The archive is as the guest has made it, and unchecked
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/files/tree", params(Place), responses((status = 200, description = "A tar archive", content_type = TAR)))]
pub async fn read_tree(target: Target, Query(place): Query<Place>) -> Answer<Response> {
    let archive = place.files(target).await?.pack(&place.path).await?;
    Ok(([(CONTENT_TYPE, TAR)], download(archive)).into_response())
}

/// Unpacks a tar archive in a folder, which it makes if need be
#[utoipa::path(put, path = "/v1/sandboxes/{sandbox}/files/tree", params(Place),
    request_body(content = String, content_type = BYTES),
    responses((status = 204, description = "All is unpacked")),
)]
pub async fn write_tree(target: Target, Query(place): Query<Place>, body: Body) -> Answer<StatusCode> {
    place.files(target).await?.extract(&place.path, streams::reader(body)).await?;
    Ok(StatusCode::NO_CONTENT)
}
