//! Ends the guest's TLS, once the real server has proved its name.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use berth_runtime::fd::Fd;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::ServerName;
use rustls::server::Acceptor;
use rustls::{CertificateError, ClientConfig, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::server::TlsStream;
use tokio_rustls::{LazyConfigAcceptor, TlsConnector};

use crate::exchange::Exchange;
use crate::greeting::offered_versions;
use crate::http::{self, Failure, Version};
use crate::job::Config;
use berth_tls::Authority;

pub struct Tls {
    provider: Arc<CryptoProvider>,
    /// In PEM.
    trusted: Vec<u8>,
    /// It is made for the first connection, since parsing a host's authorities would be much of a sandbox's start.
    client: OnceLock<ClientConfig>,
    authority: Authority,
}

impl Tls {
    pub fn new(config: &Config, system_authorities: &[u8]) -> Result<Self, Failure> {
        Ok(Self {
            provider: Arc::new(rustls::crypto::aws_lc_rs::default_provider()),
            trusted: [config.trusted.as_bytes(), b"\n", system_authorities].concat(),
            client: OnceLock::new(),
            authority: Authority::from_key(&config.authority_key)?,
        })
    }

    fn client(&self) -> Result<ClientConfig, Failure> {
        if let Some(client) = self.client.get() {
            return Ok(client.clone());
        }
        let trusted = match self.trusted.trim_ascii() {
            [] => Vec::new(),
            pem => {
                berth_tls::certificates(pem).map_err(|why| format!("the trusted authorities are unusable: {why}"))?
            }
        };
        let client = berth_tls::client(trusted, self.provider.clone())?.with_no_client_auth();
        Ok(self.client.get_or_init(|| client).clone())
    }

    pub async fn serve(&self, exchange: Arc<Exchange>, guest: Fd, server: Fd) -> Result<(), Failure> {
        let name = exchange.target.name.clone();
        let handshake = LazyConfigAcceptor::new(Acceptor::default(), guest).await?;
        let offered = offered_versions(&handshake.client_hello());
        let connect = async {
            let mut client = self.client().map_err(io::Error::other)?;
            client.alpn_protocols = offered.clone();
            let name = ServerName::try_from(name.clone()).map_err(io::Error::other)?;
            TlsConnector::from(Arc::new(client)).connect(name, server).await
        };
        let server = connect.await;
        let agreed = match &server {
            Ok(server) => server.get_ref().1.alpn_protocol(),
            Err(_) => offered.first().map(Vec::as_slice),
        };
        let version = Version::named(agreed);
        let guest = GuestStream { tls: handshake.into_stream(self.posing_as(&name, agreed)?).await?, has_ended: false };
        match server {
            Ok(server) => http::proxy(exchange, version, guest, server).await,
            Err(error) => http::refuse(exchange, version, guest, explain(&name, &error)).await,
        }
    }

    fn posing_as(&self, name: &str, protocol: Option<&[u8]>) -> Result<Arc<ServerConfig>, Failure> {
        let (certificate, key) = self.authority.issue(name)?;
        let builder =
            ServerConfig::builder_with_provider(self.provider.clone()).with_safe_default_protocol_versions()?;
        let mut config = builder.with_no_client_auth().with_single_cert(vec![certificate], key)?;
        config.alpn_protocols.extend(protocol.map(Vec::from));
        // No other connection would know the session.
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config))
    }
}

fn explain(name: &str, error: &io::Error) -> String {
    use CertificateError::{NotValidForName, NotValidForNameContext, Other, UnknownIssuer};
    let remedy = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(UnknownIssuer | Other(_))) => {
            "; if it has a private authority, give --secret-ca"
        }
        Some(rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })) => {
            "; its certificate needs that name as a subjectAltName"
        }
        _ => "",
    };
    format!("cannot trust {name}: {error}{remedy}")
}

/// It takes no leave of a program that has left. That program's socket would answer with a reset, which is recorded.
struct GuestStream {
    tls: TlsStream<Fd>,
    has_ended: bool,
}

impl AsyncRead for GuestStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        let read = ready!(Pin::new(&mut self.tls).poll_read(context, buffer));
        self.has_ended |= room > 0 && buffer.remaining() == room;
        Poll::Ready(read)
    }
}

impl AsyncWrite for GuestStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tls).poll_write(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tls).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.has_ended { self.poll_flush(context) } else { Pin::new(&mut self.tls).poll_shutdown(context) }
    }
}
