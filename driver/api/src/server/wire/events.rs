//! The lines of the answers that stream.

use serde::Serialize;
use utoipa::ToSchema;

use super::objects::{Image, Status};
use crate::server::error::ErrorBody;

#[derive(Serialize, ToSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum OutputEvent {
    /// With the offsets at which each stream goes on.
    Attached {
        id: String,
        pid: u32,
        terminal: bool,
        stdout: u64,
        stderr: u64,
        input: u64,
    },
    /// `data` is in base64.
    Output {
        stream: String,
        offset: u64,
        data: String,
    },
    Keepalive,
    Exited(Status),
    CaughtUp,
    Error(ErrorBody),
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum WatchEvent {
    Watching,
    Created { path: String },
    Written { path: String },
    Removed { path: String },
    Renamed { path: String },
    Attributes { path: String },
    Overflow,
    Keepalive,
    Error(ErrorBody),
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum PullEvent {
    Progress { stage: &'static str, layer: String, done: u64, total: u64 },
    Keepalive,
    Pulled { image: Image },
    Error(ErrorBody),
}
