//! The Unix socket and the TCP port.

use std::fs;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use axum::Router;
use berth_client::{Client, user_input};
use berth_runtime::accept;
use berth_serving::Key;
use nix::sys::socket::{setsockopt, sockopt};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};
use tracing::{debug, warn};

use super::access::Caller;
use super::connection::{self, HEAD_TIMEOUT, Tcp};
use crate::command::ApiArgs;

/// A peer that has vanished is noticed after about this many seconds of silence, and some probes.
const KEEPALIVE_IDLE: u32 = 60;

/// The first byte from a client that speaks TLS, with which no request of HTTP begins.
const HANDSHAKE: u8 = 0x16;

/// The TCP port, once it is bound.
pub struct Port {
    pub address: SocketAddr,
    pub url: String,
    pub key: Key,
}

/// Another protocol on the same TCP port.
pub struct SecondFront {
    /// Lines to print after the URLs.
    pub greeting: Vec<String>,
    /// Makes one router of its own routes and the API's.
    pub join: Box<dyn FnOnce(Router) -> Router>,
    /// For a client that speaks TLS to a port that is otherwise plain.
    pub tls: TlsAcceptor,
}

#[derive(Clone)]
enum Tls {
    Never,
    IfSpoken(TlsAcceptor),
    Always(TlsAcceptor),
}

pub struct Listeners {
    local: Option<Local>,
    remote: Option<Remote>,
}

struct Local {
    listener: UnixListener,
    path: PathBuf,
    _folder: Option<TempDir>,
}

struct Remote {
    listener: TcpListener,
    port: Port,
    tls: Option<TlsAcceptor>,
}

impl Listeners {
    pub fn bind(client: &Client, arguments: &ApiArgs) -> Result<Self> {
        let remote = arguments.listen.map(|address| Remote::bind(client, address, arguments)).transpose()?;
        let local = match &arguments.socket {
            Some(path) => Some(Local::bind(path, None)?),
            None if remote.is_some() => None,
            None if arguments.end_with.is_some() => {
                let folder = tempfile::Builder::new()
                    .prefix("berth-")
                    .permissions(PermissionsExt::from_mode(0o700))
                    .tempdir()?;
                Some(Local::bind(&folder.path().join("api.sock"), Some(folder))?)
            }
            None => Some(Local::bind(&client.settings().home.join("api.sock"), None)?),
        };
        Ok(Self { local, remote })
    }

    pub fn port(&self) -> Option<&Port> {
        self.remote.as_ref().map(|remote| &remote.port)
    }

    pub fn urls(&self) -> Vec<String> {
        let local = self.local.iter().map(|local| format!("unix://{}", local.path.display()));
        local.chain(self.port().map(|port| port.url.clone())).collect()
    }

    pub async fn serve(&self, router: Router, second: Option<SecondFront>) -> io::Error {
        tokio::select! {
            Some(error) = async { Some(self.local.as_ref()?.serve(&router).await) } => error,
            Some(error) = async { Some(self.remote.as_ref()?.serve(router.clone(), second).await) } => error,
        }
    }
}

impl Local {
    fn bind(path: &Path, _folder: Option<TempDir>) -> Result<Self> {
        let path = std::path::absolute(path)?;
        let listener = listen_at(&path).with_context(|| format!("cannot listen on {}", path.display()))?;
        Ok(Self { listener, path, _folder })
    }

    async fn serve(&self, router: &Router) -> io::Error {
        let admit = |(stream, _): (UnixStream, _)| match stream.peer_cred() {
            Ok(peer) if peer.uid() == nix::unistd::geteuid().as_raw() => {
                tokio::spawn(connection::serve(stream, Tcp(None), Caller::Local, router.clone()));
            }
            peer => warn!(?peer, "dropped a connection from another user"),
        };
        accept::run(|| self.listener.accept(), admit).await
    }
}

fn listen_at(path: &Path) -> Result<UnixListener> {
    if std::os::unix::net::UnixStream::connect(path).is_ok() {
        bail!("another server is there; stop it, or name another --socket");
    }
    if let Some(folder) = path.parent() {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    }
    if path.symlink_metadata().is_ok_and(|stale| stale.file_type().is_socket()) {
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path).map_err(|error| anyhow::anyhow!("{error}; name another --socket"))?;
    fs::set_permissions(path, PermissionsExt::from_mode(0o600))?;
    Ok(listener)
}

impl Drop for Local {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_file(&self.path) {
            warn!(%error, "cannot remove the socket");
        }
    }
}

impl Remote {
    fn bind(client: &Client, address: SocketAddr, arguments: &ApiArgs) -> Result<Self> {
        let key = Key::load(arguments.key_file.as_deref(), arguments.e2b.then(|| client.home().notes()))?;
        let tls = match (&arguments.tls_cert, &arguments.tls_key) {
            (Some(chain), Some(key)) => Some(acceptor(chain, key)?),
            _ if address.ip().to_canonical().is_loopback() || arguments.no_tls => None,
            _ => bail!("{address} is not on loopback; give --tls-cert and --tls-key, or accept the risk with --no-tls"),
        };
        let listener = accept::listen_tcp(address)
            .map_err(|error| anyhow::anyhow!("cannot listen on {address}: {error}; give --listen another port"))?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let url = format!("{}://{address}", if tls.is_some() { "https" } else { "http" });
        Ok(Self { listener: TcpListener::from_std(listener)?, port: Port { address, url, key }, tls })
    }

    async fn serve(&self, router: Router, second: Option<SecondFront>) -> io::Error {
        let (router, tls) = match second {
            Some(second) => ((second.join)(router), Tls::IfSpoken(second.tls)),
            None => (router, Tls::Never),
        };
        let tls = self.tls.clone().map_or(tls, Tls::Always);
        let admit = |(stream, _)| {
            let serve = serve_remote(stream, tls.clone(), Caller::Remote(self.port.key), router.clone());
            tokio::spawn(async move {
                if let Err(error) = serve.await {
                    debug!(%error, "a connection ended before its first request");
                }
            });
        };
        accept::run(|| self.listener.accept(), admit).await
    }
}

impl Tls {
    async fn acceptor_for(self, stream: &TcpStream) -> io::Result<Option<TlsAcceptor>> {
        match self {
            Self::Never => Ok(None),
            Self::Always(acceptor) => Ok(Some(acceptor)),
            Self::IfSpoken(acceptor) => {
                let mut first = [0];
                tokio::time::timeout(HEAD_TIMEOUT, stream.peek(&mut first)).await??;
                Ok((first == [HANDSHAKE]).then_some(acceptor))
            }
        }
    }
}

async fn serve_remote(stream: TcpStream, tls: Tls, caller: Caller, router: Router) -> io::Result<()> {
    stream.set_nodelay(true)?;
    setsockopt(&stream, sockopt::KeepAlive, &true)?;
    setsockopt(&stream, sockopt::TcpKeepIdle, &KEEPALIVE_IDLE)?;
    let tcp = Tcp(Some(Arc::new(stream.as_fd().try_clone_to_owned()?)));
    match tls.acceptor_for(&stream).await? {
        Some(tls) => {
            let stream = tokio::time::timeout(HEAD_TIMEOUT, tls.accept(stream)).await??;
            connection::serve(stream, tcp, caller, router).await
        }
        None => connection::serve(stream, tcp, caller, router).await,
    }
    Ok(())
}

fn acceptor(chain: &Path, key: &Path) -> Result<TlsAcceptor> {
    let unusable = |path: &Path, what| format!("{} has no {what} in PEM", path.display());
    let certificates = CertificateDer::pem_slice_iter(user_input::read(chain)?.as_bytes()).collect::<Result<_, _>>();
    let certificates = certificates.with_context(|| unusable(chain, "certificate"))?;
    let private_key = PrivateKeyDer::from_pem_slice(user_input::read(key)?.as_bytes());
    let private_key = private_key.with_context(|| unusable(key, "private key"))?;
    let config = ServerConfig::builder_with_provider(Arc::new(crypto::aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates, private_key)
        .context("--tls-cert must be a certificate for the key in --tls-key")?;
    Ok(Arc::new(config).into())
}
