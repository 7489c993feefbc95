//! A sandbox, as the control API tells of it.

use std::time::SystemTime;

use berth_client::{OnExpire, SandboxInfo, text};
use serde_json::{Value, json};

use crate::facts::Facts;
use crate::front::Front;
use crate::hosted::{Hosted, is_paused};

/// The SDKs choose what to use by this, and it opens everything.
const ENVD_VERSION: &str = "0.6.4";
const CLIENT_ID: &str = "berth";
const NEVER: &str = "9999-01-01T00:00:00.000Z";

/// What a client needs to use it.
pub fn connection(front: &Front, hosted: &Hosted) -> Value {
    json!({
        "templateID": hosted.facts.template,
        "sandboxID": hosted.name(),
        "clientID": CLIENT_ID,
        "envdVersion": ENVD_VERSION,
        "envdAccessToken": front.access_token(hosted.sandbox.id()),
        "trafficAccessToken": front.traffic_token(hosted.sandbox.id()),
        "domain": front.domain.to_string(),
    })
}

pub fn state(info: &SandboxInfo) -> &'static str {
    if is_paused(info) { "paused" } else { "running" }
}

pub fn detail(front: &Front, info: &SandboxInfo, facts: &Facts) -> Value {
    let settings = &facts.settings;
    let end = match &info.expires_at {
        Some(deadline) => deadline.clone(),
        None if is_paused(info) => text::timestamp(SystemTime::now()),
        None => NEVER.into(),
    };
    let mut network = json!({
        "allowPublicTraffic": settings.public_traffic,
        "allowOut": settings.egress.allow,
        "denyOut": settings.egress.deny,
    });
    if let Some(mask) = &settings.mask_request_host {
        network["maskRequestHost"] = json!(mask);
    }
    json!({
        "templateID": facts.template,
        "alias": facts.template,
        "sandboxID": info.name,
        "clientID": CLIENT_ID,
        "envdVersion": ENVD_VERSION,
        "domain": front.domain.to_string(),
        "startedAt": info.created_at,
        "endAt": end,
        "cpuCount": info.cpus,
        "memoryMB": info.memory_bytes >> 20,
        "diskSizeMB": info.disk_bytes >> 20,
        "state": state(info),
        "metadata": facts.metadata,
        "allowInternetAccess": settings.egress.internet,
        "network": network,
        "lifecycle": {
            "autoResume": settings.auto_resume.is_some(),
            "onTimeout": if settings.on_timeout == OnExpire::Remove { "kill" } else { "pause" },
        },
        "pausedRetentionSeconds": null,
        "expiresAt": null,
    })
}
