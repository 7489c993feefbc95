//! Timeouts, pausing, resuming and killing.

use std::time::{Duration, SystemTime};

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use berth_client::{Changes, Engine, SandboxInfo, text};
use serde::Deserialize;

use super::describe;
use crate::error::{Answer, Kind, not_honoured};
use crate::front::Front;
use crate::hosted::{Hosted, Memory, is_paused, ttl};

pub const DEFAULT_TIMEOUT: u32 = 300;
pub const WITHOUT_MEMORY: &str = "keep_memory=False (keepMemory in JavaScript)";

pub fn done() -> Answer<Response> {
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub fn needs_kvm(engine: Option<Engine>, option: &str, instead: &str) -> Answer<()> {
    if engine == Some(Engine::Kvm) {
        return Ok(());
    }
    let why = format!("`{option}` saves memory, which the emulated engine cannot; use {instead}, or a host with KVM");
    Err(Kind::Invalid.because(why))
}

pub async fn running_info(front: &Front, hosted: &Hosted) -> Answer<SandboxInfo> {
    let info = hosted.info(front.client()).await?;
    if is_paused(&info) { Err(Kind::Conflict.because("the sandbox is paused; connect to it first")) } else { Ok(info) }
}

pub async fn kill(front: &Front, hosted: &Hosted) -> Answer<Response> {
    front.client().remove(hosted.name(), true).await?;
    done()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
}

/// It resumes one that is paused, and never shortens a timeout.
pub async fn connect(front: &Front, hosted: &Hosted, request: Connect) -> Answer<Response> {
    let client = front.client();
    let seconds = request.timeout.unwrap_or(DEFAULT_TIMEOUT);
    let info = hosted.info(client).await?;
    let status = if is_paused(&info) {
        hosted.resume(front, &info, seconds, request.memory.into()).await?;
        StatusCode::CREATED
    } else {
        let wanted = text::timestamp(SystemTime::now() + ttl(seconds));
        if info.expires_at.is_some_and(|deadline| deadline < wanted) {
            hosted.set_timeout(client, seconds).await?;
        }
        StatusCode::OK
    };
    Ok((status, Json(describe::connection(front, hosted))).into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Timeout {
    timeout: u32,
}

pub async fn set_timeout(front: &Front, hosted: &Hosted, Timeout { timeout }: Timeout) -> Answer<Response> {
    running_info(front, hosted).await?;
    hosted.set_timeout(front.client(), timeout).await?;
    done()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Pause {
    memory: Option<bool>,
    require_healthy_guest: Option<bool>,
}

pub async fn pause(front: &Front, hosted: &Hosted, request: Pause) -> Answer<Response> {
    if request.require_healthy_guest == Some(true) {
        return Err(not_honoured("requireHealthyGuest", "leave it out"));
    }
    let client = front.client();
    let (info, memory) = (hosted.info(client).await?, Memory::from(request.memory));
    if memory == Memory::Kept && !is_paused(&info) {
        needs_kvm(info.engine, "pause", WITHOUT_MEMORY)?;
    }
    hosted.spare(client, None).await?;
    let paused = match memory {
        _ if is_paused(&info) => return Err(Kind::Conflict.because("the sandbox is paused already")),
        Memory::Kept => hosted.sandbox.suspend().await,
        Memory::Discarded => client.stop(hosted.name(), Duration::ZERO).await,
    };
    if paused.is_err() && hosted.sandbox.ready().await.is_ok() {
        client.update(hosted.name(), Changes { on_expire: Some(info.on_expire), ..Changes::default() }).await?;
    }
    paused?;
    done()
}
