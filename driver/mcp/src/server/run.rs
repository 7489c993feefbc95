//! Serves until the client leaves, and then removes its sandboxes.

use std::sync::Arc;

use anyhow::{Context, Result};
use berth_client::Client;
use rmcp::ServiceExt;
use tokio::signal::unix::{SignalKind, signal};

use super::fleet::{Fleet, Recipe};
use super::tools::Tools;

pub async fn serve(client: Client, recipe: Recipe) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let fleet = Arc::new(Fleet::new(client, recipe));
    let session = async {
        let running = Tools(fleet.clone()).serve(rmcp::transport::stdio()).await;
        running.context("the client did not begin a session of MCP")?.waiting().await?;
        Ok(())
    };
    let outcome = tokio::select! {
        outcome = session => outcome,
        never = fleet.renew_leases() => match never {},
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    let removed = fleet.remove_passing().await;
    outcome.and(removed.context("cannot remove a sandbox, which will remove itself"))
}
