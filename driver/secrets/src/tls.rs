//! Ends the guest's TLS, once the real server has proved its name.

use std::sync::Arc;

use berth_runtime::fd::Fd;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::ServerName;
use rustls::server::Acceptor;
use rustls::{ClientConfig, ServerConfig};
use tokio_rustls::{LazyConfigAcceptor, TlsConnector};

use crate::authority::Authority;
use crate::exchange::Exchange;
use crate::greeting::offered_versions;
use crate::http::{self, Failure, Version};
use crate::job::Config;

pub struct Tls {
    provider: Arc<CryptoProvider>,
    client: ClientConfig,
    authority: Authority,
}

impl Tls {
    pub fn new(config: &Config) -> Result<Self, Failure> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let trusted = match config.trusted.trim() {
            "" => Vec::new(),
            pem => berth_tls::certificates(pem.as_bytes())?,
        };
        let client = berth_tls::client(trusted, provider.clone())?.with_no_client_auth();
        Ok(Self { provider, client, authority: Authority::from_key(&config.authority_key)? })
    }

    pub async fn serve(&self, exchange: Arc<Exchange>, guest: Fd, server: Fd) -> Result<(), Failure> {
        let name = exchange.target.name.clone();
        let handshake = LazyConfigAcceptor::new(Acceptor::default(), guest).await?;
        let offered = offered_versions(&handshake.client_hello());
        let mut client = self.client.clone();
        client.alpn_protocols = offered.clone();
        let server = TlsConnector::from(Arc::new(client)).connect(ServerName::try_from(name.clone())?, server).await;
        let agreed = match &server {
            Ok(server) => server.get_ref().1.alpn_protocol(),
            Err(_) => offered.first().map(Vec::as_slice),
        };
        let version = Version::named(agreed);
        let guest = handshake.into_stream(self.posing_as(&name, agreed)?).await?;
        match server {
            Ok(server) => http::proxy(exchange, version, guest, server).await,
            Err(error) => {
                let why = format!("cannot trust {name}: {error}; if it has a private authority, give --secret-ca");
                http::refuse(exchange, version, guest, why).await
            }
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
