//! Listens for the gateway, and serves it until either ends.

use std::fs;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use berth_client::Client;
use berth_runtime::accept;
use berth_runtime::pidfd::Pidfd;
use nix::sys::stat::{Mode, umask};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::proto::compute_driver_server::ComputeDriverServer;
use super::{driver, exporter, service, telemetry};
use crate::command::ServeArgs;

const LAST_TRACES_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn serve(client: &Client, arguments: ServeArgs) -> Result<()> {
    let socket =
        arguments.bind_socket.clone().context("there is no socket to listen on; give --bind-socket, or --install")?;
    let peer = arguments.expected_peer_pid;
    if peer.is_none() && !arguments.allow_same_uid_peer {
        bail!("say who may connect, with --expected-peer-pid or --allow-same-uid-peer");
    }
    let gateway = peer.map(Pidfd::open).transpose().context("the process in --expected-peer-pid is gone")?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    umask(Mode::from_bits_truncate(0o077));
    let traces = telemetry::start(&arguments.log_level, arguments.otlp_endpoint.as_deref())?;
    let listener = bind(&socket).await.with_context(|| format!("cannot listen on {}", socket.display()))?;
    let driver = driver::Driver::start(client.clone(), arguments)?;
    let metrics = client.settings().metrics.map(|address| exporter::serve(driver.clone(), address)).transpose()?;
    tracing::info!(socket = %socket.display(), version = env!("CARGO_PKG_VERSION"), "serving");

    let (connections, incoming) = tokio::sync::mpsc::unbounded_channel();
    let admit = |(stream, _): (UnixStream, _)| match stream.peer_cred() {
        Ok(caller)
            if caller.uid() == nix::unistd::geteuid().as_raw() && peer.is_none_or(|pid| caller.pid() == Some(pid)) =>
        {
            if connections.send(Ok::<_, std::io::Error>(stream)).is_err() {
                tracing::warn!("dropped a connection, because the server has ended");
            }
        }
        caller => tracing::warn!(?caller, "dropped a connection from another process"),
    };
    let server = tonic::transport::Server::builder()
        .trace_fn(telemetry::span)
        .add_service(ComputeDriverServer::new(service::Service(Arc::clone(&driver))));
    let outcome = tokio::select! {
        error = accept::run(|| listener.accept(), admit) => Err(error).context("the listener broke"),
        result = server.serve_with_incoming(UnboundedReceiverStream::new(incoming)) => result.context("the server failed"),
        Some(error) = async { Some(metrics?.await) } => Err(error).context("the metrics listener broke"),
        Some(_) = async { Some(gateway?.ended().await) } => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    if let Err(error) = fs::remove_file(socket) {
        tracing::warn!(%error, "left the socket behind");
    }
    if let Some(traces) = traces
        && let Err(error) =
            tokio::task::spawn_blocking(move || traces.shutdown_with_timeout(LAST_TRACES_TIMEOUT)).await?
    {
        tracing::warn!(%error, "the last traces were not sent");
    }
    outcome
}

async fn bind(path: &Path) -> Result<UnixListener> {
    if UnixStream::connect(path).await.is_ok() {
        bail!("another driver is serving there; stop it first");
    }
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    if path.symlink_metadata().is_ok_and(|stale| stale.file_type().is_socket()) {
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    Ok(listener)
}
