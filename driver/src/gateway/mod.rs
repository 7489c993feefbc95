//! The `vm` compute driver of an OpenShell gateway: an adapter over the library.
//!
//! [`service`] speaks the gateway's protocol, and [`guest`] knows what its supervisor needs. [`driver`] is what
//! remains: which sandboxes should exist, and the task that provisions and watches each.

mod driver;
mod guest;
mod records;
mod service;
mod telemetry;

mod proto {
    #![allow(clippy::large_enum_variant)]
    tonic::include_proto!("openshell.compute.v1");
}

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use berth::Berth;
use berth_runtime::accept;
use berth_runtime::pidfd::Pidfd;
use clap::Args;
use nix::sys::stat::{Mode, umask};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio_stream::wrappers::UnboundedReceiverStream;

use self::proto::compute_driver_server::ComputeDriverServer;

/// The file name that a gateway looks for.
pub const DRIVER_NAME: &str = "openshell-driver-vm";
const UNSUPPORTED: &str = "berth does not support OpenShell 0.1 gateways; use a gateway from v0.0.91 to v0.0.111";

#[derive(Debug, Clone, Args)]
pub struct ServeArgs {
    /// Link berth into DIR, where the gateway finds it, and exit [default: ~/.local/libexec/openshell]
    #[arg(long, value_name = "DIR", num_args = 0..=1)]
    install: Option<Option<PathBuf>>,
    /// Let --install set aside a driver that is there
    #[arg(long, requires = "install")]
    force: bool,
    /// The Unix socket to listen on
    #[arg(long, env = "OPENSHELL_COMPUTE_DRIVER_SOCKET", value_name = "PATH")]
    bind_socket: Option<PathBuf>,
    /// Answer only this process, and end with it
    #[arg(long, value_name = "PID")]
    expected_peer_pid: Option<i32>,
    /// Answer any process of this user
    #[arg(long)]
    allow_same_uid_peer: bool,
    /// The gateway's URL, as the host reaches it
    #[arg(long, env = "OPENSHELL_GRPC_ENDPOINT", value_name = "URL")]
    openshell_endpoint: Option<tonic::transport::Uri>,
    /// Where requests and tokens are kept [default: gateway under BERTH_HOME]
    #[arg(long, env = "OPENSHELL_VM_DRIVER_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The image of a request that names none
    #[arg(long, env = "OPENSHELL_SANDBOX_IMAGE", default_value = "", value_name = "IMAGE")]
    default_image: String,
    /// Virtual CPUs, unless a request has a limit
    #[arg(long, env = "OPENSHELL_VM_DRIVER_VCPUS", default_value_t = 2)]
    vcpus: u8,
    /// Memory, unless a request has a limit
    #[arg(long, env = "OPENSHELL_VM_DRIVER_MEM_MIB", default_value_t = 2048)]
    mem_mib: u32,
    /// The size of each writable disk
    #[arg(long, env = "OPENSHELL_VM_OVERLAY_DISK_MIB", default_value_t = 4096)]
    overlay_disk_mib: u32,
    /// The gateway's authority, for an https endpoint
    #[arg(long, env = "OPENSHELL_VM_TLS_CA", value_name = "FILE")]
    guest_tls_ca: Option<PathBuf>,
    /// The supervisors' client certificate
    #[arg(long, env = "OPENSHELL_VM_TLS_CERT", value_name = "FILE")]
    guest_tls_cert: Option<PathBuf>,
    /// The supervisors' client key
    #[arg(long, env = "OPENSHELL_VM_TLS_KEY", value_name = "FILE")]
    guest_tls_key: Option<PathBuf>,
    /// error, warn, info, debug or trace
    #[arg(long, env = "OPENSHELL_LOG_LEVEL", default_value = "info", value_name = "LEVEL")]
    log_level: String,
    /// Send traces to this OTLP collector, by gRPC
    #[arg(long, env = "OPENSHELL_OTLP_ENDPOINT", value_name = "URL")]
    otlp_endpoint: Option<String>,
    /// Accepted, and unused: berth needs none
    #[arg(long, value_name = "IMAGE")]
    bootstrap_image: Option<String>,
    /// Accepted, and unused
    #[arg(long, value_name = "N")]
    krun_log_level: Option<u32>,
}

/// Whether these are the arguments of a gateway whose contract berth does not speak.
pub fn refuse_newer(arguments: &[std::ffi::OsString]) -> Option<&'static str> {
    let newer = arguments.iter().any(|argument| argument == "--grpc-endpoint" || argument == "--admission-config-json");
    (newer && arguments.get(1).is_some_and(|command| command == "serve")).then_some(UNSUPPORTED)
}

pub async fn serve(berth: &Berth, arguments: ServeArgs) -> Result<()> {
    if let Some(folder) = arguments.install {
        return install(&berth.settings().program, folder, arguments.force);
    }
    let socket =
        arguments.bind_socket.clone().context("there is no socket to listen on; give --bind-socket, or --install")?;
    let peer = arguments.expected_peer_pid;
    if peer.is_none() && !arguments.allow_same_uid_peer {
        bail!("say who may connect, with --expected-peer-pid or --allow-same-uid-peer");
    }
    let gateway = peer.map(Pidfd::open).transpose().context("the process in --expected-peer-pid is gone")?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    umask(Mode::from_bits_truncate(0o077));
    let traces = telemetry::start(&arguments.log_level, arguments.otlp_endpoint.as_deref())?;
    let listener = bind(&socket).await.with_context(|| format!("cannot listen on {}", socket.display()))?;
    let driver = driver::Driver::start(berth.clone(), arguments)?;
    let metrics =
        berth.settings().metrics.map(|address| telemetry::serve_metrics(driver.clone(), address)).transpose()?;
    tracing::info!(socket = %socket.display(), version = env!("CARGO_PKG_VERSION"), "serving");

    let (connections, incoming) = tokio::sync::mpsc::unbounded_channel();
    let admit = |(stream, _): (UnixStream, _)| match stream.peer_cred() {
        Ok(caller)
            if caller.uid() == nix::unistd::geteuid().as_raw() && peer.is_none_or(|pid| caller.pid() == Some(pid)) =>
        {
            let _ = connections.send(Ok::<_, std::io::Error>(stream));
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
    let _ = fs::remove_file(socket);
    let _ = tokio::task::spawn_blocking(|| {
        traces.map(|traces| traces.shutdown_with_timeout(std::time::Duration::from_secs(2)))
    })
    .await;
    outcome
}

async fn bind(path: &Path) -> Result<UnixListener> {
    if UnixStream::connect(path).await.is_ok() {
        bail!("another driver is serving there; stop it first");
    }
    path.parent().map(fs::create_dir_all).transpose()?;
    if path.symlink_metadata().is_ok_and(|stale| std::os::unix::fs::FileTypeExt::is_socket(&stale.file_type())) {
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    Ok(listener)
}

fn install(program: &Path, folder: Option<PathBuf>, force: bool) -> Result<()> {
    let folder = folder
        .or(std::env::home_dir().map(|home| home.join(".local/libexec/openshell")))
        .context("there is no home folder; name a folder")?;
    let link = folder.join(DRIVER_NAME);
    fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    if link.canonicalize().ok().as_deref() != Some(program) {
        if link.symlink_metadata().is_ok() {
            if !force {
                bail!(
                    "{} is another driver; add --force to set it aside as {DRIVER_NAME}.before-berth",
                    link.display()
                );
            }
            fs::rename(&link, link.with_extension("before-berth"))?;
        }
        symlink(program, &link).with_context(|| format!("cannot make {}", link.display()))?;
    }
    crate::cli::notice(format_args!(
        "set driver_dir = {folder:?} under [openshell.drivers.vm] if the gateway has a driver of its own"
    ));
    crate::cli::say(link.display())
}
