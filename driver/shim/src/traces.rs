//! Removes what containers have left on the host, whether or not their shims live.

use std::path::Path;

use anyhow::Result;
use berth_client::{Client, Error, Name};
use tracing::warn;

use crate::bundle::Bundle;
use crate::translate::{BUNDLE_LABEL, IDENTITY_LABEL};
use crate::{cgroups, root};

pub async fn remove(client: &Client, bundle: &Bundle) -> Result<()> {
    if !bundle.is_pause() {
        let name = bundle.sandbox_name()?;
        if label(client, &name, IDENTITY_LABEL)? == Some(bundle.identity()) {
            match client.remove(&name, true).await {
                Ok(()) | Err(Error::NoSuchSandbox(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        cgroups::remove(&cgroups::folders(bundle)?)?;
    }
    if let Err(error) = collect(client).await {
        warn!("cannot collect what is unused: {error:#}");
    }
    Ok(())
}

/// Removes the sandboxes that containerd has forgotten, as it does all in a reboot, and then the unused images.
pub async fn collect(client: &Client) -> Result<()> {
    for name in client.names()? {
        if let Err(error) = remove_if_forgotten(client, &name).await {
            warn!(%error, %name, "cannot collect a sandbox");
        }
    }
    let client = client.clone();
    tokio::task::spawn_blocking(move || root::collect(&client)).await?
}

async fn remove_if_forgotten(client: &Client, name: &Name) -> Result<(), Error> {
    let Some(folder) = label(client, name, BUNDLE_LABEL)? else { return Ok(()) };
    if Path::new(&folder).try_exists()? {
        return Ok(());
    }
    match client.remove(name, false).await {
        Err(Error::StillRunning(_) | Error::NoSuchSandbox(_)) => Ok(()),
        removed => removed,
    }
}

/// `None` also for a sandbox that is no container, whatever its user has labelled it.
fn label(client: &Client, name: &Name, key: &str) -> Result<Option<String>, Error> {
    match client.home().sandbox(name).spec() {
        Ok(spec) => Ok(spec.options.pod.and(spec.options.labels.get(key).cloned())),
        Err(Error::NoSuchSandbox(_)) => Ok(None),
        Err(error) => Err(error),
    }
}
