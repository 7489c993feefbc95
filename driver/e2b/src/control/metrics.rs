//! What a sandbox uses now. berth keeps no history of that.

use std::time::{Duration, Instant};

use axum::Json;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::{Answer, Kind};
use crate::front::Front;
use crate::hosted::{Hosted, is_paused};

/// E2B has a sample for each 5 seconds. A range that has ended within that still gets the present one.
const STEP_SECONDS: i64 = 5;
/// Over which the CPUs' use is measured.
const INTERVAL: Duration = Duration::from_millis(200);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Range {
    start: Option<i64>,
    end: Option<i64>,
}

pub async fn get(front: &Front, hosted: &Hosted, range: Range) -> Answer<Response> {
    let now = Timestamp::now();
    let is_wanted = range.start.is_none_or(|start| start <= now.as_second())
        && range.end.is_none_or(|end| end >= now.as_second() - STEP_SECONDS);
    let runs = !is_paused(&hosted.info(front.client()).await?);
    let samples = if is_wanted && runs { vec![sample(hosted, now).await?] } else { Vec::new() };
    Ok(Json(samples).into_response())
}

async fn sample(hosted: &Hosted, now: Timestamp) -> Answer<Value> {
    let usage = async || -> Answer<_> {
        let guest = hosted.sandbox.stats().await?.guest;
        Ok((guest.ok_or_else(|| Kind::Busy.because("the sandbox does not answer; try again"))?, Instant::now()))
    };
    let (before, began) = usage().await?;
    tokio::time::sleep(INTERVAL).await;
    let (after, ended) = usage().await?;
    let used = Duration::from_micros(after.cpu_micros.saturating_sub(before.cpu_micros));
    let share = used.div_duration_f64(ended - began) / f64::from(hosted.options.cpus);
    Ok(json!({
        "timestamp": format!("{now:.0}"),
        "timestampUnix": now.as_second(),
        "cpuCount": hosted.options.cpus,
        "cpuUsedPct": 100.0 * share.min(1.0),
        "memUsed": after.memory_total_bytes.saturating_sub(after.memory_available_bytes),
        "memTotal": after.memory_total_bytes,
        "memCache": cached_bytes(&hosted.read_text("/proc/meminfo").await?)?,
        "diskUsed": after.disk_used_bytes,
        "diskTotal": after.disk_total_bytes,
    }))
}

fn cached_bytes(meminfo: &str) -> Answer<u64> {
    let kib = meminfo.lines().find_map(|line| line.strip_prefix("Cached:")?.split_whitespace().next()?.parse().ok());
    let kib: u64 = kib.ok_or_else(|| Kind::Internal.because("the guest's /proc/meminfo tells of no cache"))?;
    Ok(kib.saturating_mul(1024))
}
