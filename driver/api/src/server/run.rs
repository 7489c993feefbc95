//! Runs the server until it is told to end.

use std::convert::Infallible;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_client::{Client, Name};
use berth_runtime::pidfd::Pidfd;
use berth_serving::Gate;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing::warn;

use super::listen::{Listeners, Port, SecondFront};
use super::routes;
use super::state::Api;
use crate::command::ApiArgs;

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
const RECEIPT_SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
/// What the changes that are under way get to finish.
const FINISH_TIMEOUT: Duration = Duration::from_secs(30);

pub fn print_document() -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{:#}", routes::document())?)
}

/// It listens, and answers nothing until it is run.
pub struct Server {
    api: Api,
    listeners: Listeners,
    companion: Option<Pidfd>,
}

impl Server {
    pub fn bind(client: Client, arguments: &ApiArgs) -> Result<Self> {
        let companion = arguments.end_with.map(Pidfd::open).transpose().context("the process in --end-with is gone")?;
        // Each stream takes two or three.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let gate = Arc::new(Gate::new(client, arguments.caps, arguments.permits.clone())?);
        let listeners = Listeners::bind(&gate.client, arguments)?;
        Ok(Self { api: Api { gate, metrics: Arc::default() }, listeners, companion })
    }

    pub fn gate(&self) -> Arc<Gate> {
        self.api.gate.clone()
    }

    pub fn port(&self) -> Option<&Port> {
        self.listeners.port()
    }

    pub async fn run(self, second: Option<SecondFront>) -> Result<()> {
        let Self { api, listeners, companion } = self;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let router = routes::router(api.clone());
        for line in listeners.urls().iter().chain(second.iter().flat_map(|second| &second.greeting)) {
            writeln!(std::io::stdout(), "{line}")?;
        }
        let outcome = tokio::select! {
            error = listeners.serve(router, second) => Err(error).context("a listener broke"),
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
