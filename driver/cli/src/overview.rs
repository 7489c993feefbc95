//! `df`, `info` and `version`.

use anyhow::Result;
use berth_client::{Client, Protocol, State, Usage, UsageKind, kernel, resolve_engine};
use indicatif::HumanBytes;
use serde::Serialize;
use serde_json::json;

use crate::filter;
use crate::listing::{ObjectStyle, list, word};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize)]
struct Total {
    #[serde(rename = "type")]
    kind: UsageKind,
    count: usize,
    in_use: usize,
    size_bytes: u64,
    /// What those that are not in use take.
    reclaimable_bytes: u64,
}

fn remedy(kind: UsageKind) -> &'static str {
    match kind {
        UsageKind::Images => "berth prune -a",
        UsageKind::Sandboxes => "berth rm",
        UsageKind::Volumes => "berth volume prune",
        UsageKind::Snapshots => "berth snapshots rm",
        UsageKind::Templates => "berth prune",
        UsageKind::Kernels => "berth prune -a",
        _ => "berth prune",
    }
}

pub fn df(client: &Client, verbose: bool, as_json: bool) -> Result<()> {
    let all = client.usage()?;
    let size = |bytes| HumanBytes(bytes).to_string();
    if verbose {
        return list(&all, as_json, ["TYPE", "NAME", "SIZE", "IN USE"], |usage| {
            [
                word(usage.kind),
                usage.name.clone(),
                size(usage.size_bytes),
                if usage.in_use { "yes" } else { "no" }.into(),
            ]
        });
    }
    let total = |&kind: &UsageKind| {
        let these: Vec<&Usage> = all.iter().filter(|usage| usage.kind == kind).collect();
        Total {
            kind,
            count: these.len(),
            in_use: these.iter().filter(|usage| usage.in_use).count(),
            size_bytes: these.iter().map(|usage| usage.size_bytes).sum(),
            reclaimable_bytes: these.iter().filter(|usage| !usage.in_use).map(|usage| usage.size_bytes).sum(),
        }
    };
    let totals: Vec<_> = UsageKind::ALL.iter().map(total).collect();
    list(&totals, as_json, ["TYPE", "COUNT", "IN USE", "SIZE", "RECLAIMABLE", "BY"], |total| {
        let Total { kind, count, in_use, size_bytes, reclaimable_bytes } = *total;
        [word(kind), word(count), word(in_use), size(size_bytes), size(reclaimable_bytes), remedy(kind).into()]
    })
}

pub fn version(style: &ObjectStyle) -> Result<()> {
    let version = json!({ "version": VERSION, "protocol": Protocol::current().version });
    style.print(&version, &json!({ "Client": version, "Server": version }))
}

/// Returns the exit status.
pub async fn info(client: &Client, style: &ObjectStyle) -> Result<u8> {
    let settings = client.settings();
    let (sandboxes, status) = filter::find(client, &[], true).await?;
    let count = |state| sandboxes.iter().filter(|info| info.state == state).count();
    // `berth doctor` tells why there is none.
    let engine = resolve_engine(client.host(), settings.engine).ok().map(|(engine, _)| engine);
    let info = json!({
        "version": VERSION,
        "home": settings.home.to_string_lossy(),
        "engine": engine,
        "kernel": kernel::find(settings, client.host(), None).ok().map(|path| path.display().to_string()),
        "cpus": std::thread::available_parallelism()?,
        "memory_bytes": nix::sys::sysinfo::sysinfo()?.ram_total(),
        "sandboxes": sandboxes.len(),
        "running": count(State::Running),
        "paused": count(State::Paused),
        "suspended": sandboxes.iter().filter(|info| info.suspended).count(),
        "images": client.images().list()?.len(),
        "volumes": client.home().volumes().names()?.len(),
        "snapshots": client.snapshots()?.len(),
    });
    let aliases = json!({
        "ServerVersion": VERSION,
        "Containers": info["sandboxes"],
        "ContainersRunning": info["running"],
        "NCPU": info["cpus"],
        "MemTotal": info["memory_bytes"],
    });
    style.print(&info, &aliases).map(|()| status)
}
