//! Runs the server until it is told to end.

use std::convert::Infallible;
use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_client::{Client, Name};
use berth_runtime::pidfd::Pidfd;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing::warn;

use super::listen::Listeners;
use super::routes;
use super::state::Api;
use crate::command::ApiArgs;

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
const RECEIPT_SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
/// What the changes that are under way get to finish.
const FINISH_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn serve(client: Client, arguments: ApiArgs) -> Result<()> {
    if arguments.openapi {
        return Ok(writeln!(std::io::stdout(), "{:#}", routes::document())?);
    }
    let companion = arguments.end_with.map(Pidfd::open).transpose().context("the process in --end-with is gone")?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    // Each stream takes two or three.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;

    let api = Api::new(client, &arguments)?;
    let listeners = Listeners::bind(&api.client, &arguments)?;
    let router = routes::router(api.clone());
    for url in listeners.urls()? {
        writeln!(std::io::stdout(), "{url}")?;
    }
    let outcome = tokio::select! {
        error = listeners.serve(router) => Err(error).context("a listener broke"),
        never = sweep_leases(&api) => match never {},
        never = sweep_receipts(&api) => match never {},
        Some(_) = async { Some(companion?.ended().await) } => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    drop(listeners);
    if tokio::time::timeout(FINISH_TIMEOUT, api.threads.finished()).await.is_err() {
        warn!("ended with a change under way");
    }
    outcome
}

/// A sandbox that does not run has no keeper to remove it. It takes two looks, so that after the host has slept the
/// holder of a lease has time to renew it.
async fn sweep_leases(api: &Api) -> Infallible {
    let mut suspects: Vec<Name> = Vec::new();
    loop {
        let client = api.client.clone();
        let sweep = async move || {
            let lapsed = client.lapsed_leases()?;
            for name in lapsed.iter().filter(|name| suspects.contains(name)) {
                if let Err(error) = client.prune_sandbox(name).await {
                    warn!(%error, "cannot remove sandbox {name}, whose lease has lapsed");
                }
            }
            Ok(lapsed)
        };
        suspects = api.threads.run(sweep).await.unwrap_or_else(|error| {
            warn!(%error, "cannot remove the sandboxes whose leases have lapsed");
            Vec::new()
        });
        tokio::time::sleep(SWEEP_INTERVAL).await;
    }
}

async fn sweep_receipts(api: &Api) -> Infallible {
    loop {
        let receipts = api.client.home().receipts();
        if let Err(error) = api.threads.run(async move || receipts.sweep()).await {
            warn!(%error, "cannot remove the old answers to requests with keys");
        }
        tokio::time::sleep(RECEIPT_SWEEP_INTERVAL).await;
    }
}
