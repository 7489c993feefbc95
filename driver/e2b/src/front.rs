//! What every request shares.

use std::sync::Arc;

use anyhow::Result;
use berth_client::Client;
use berth_serving::{Gate, Key};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

use crate::certificates::Certificates;
use crate::domain::Domain;
use crate::turns::Turns;
use crate::watchers::Watchers;

const SEARCHES_AT_ONCE: usize = 4;

pub struct Front {
    pub(crate) gate: Arc<Gate>,
    pub(crate) domain: Domain,
    pub(crate) turns: Turns,
    pub(crate) watchers: Watchers,
    /// For the sandbox of a signed URL. Anyone can ask for one, and it reads the record of every sandbox.
    pub(crate) searches: Arc<Semaphore>,
    key: Key,
    certificates: Certificates,
}

impl Front {
    /// `port` is the one that the server listens on.
    pub fn new(gate: Arc<Gate>, key: Key, domain: Option<&str>, port: u16) -> Result<Self> {
        let domain = Domain::new(domain, port)?;
        let certificates = Certificates::new(&gate.client.home().notes(), &domain.name)?;
        let searches = Arc::new(Semaphore::new(SEARCHES_AT_ONCE));
        Ok(Self { gate, domain, searches, turns: Turns::default(), watchers: Watchers::default(), key, certificates })
    }

    /// Lines for a shell, which point the SDKs to the server at `url`.
    pub fn exports(&self, url: &str) -> Result<Vec<String>> {
        let variables = [
            ("E2B_API_URL", url.to_owned()),
            ("E2B_SANDBOX_URL", url.to_owned()),
            ("E2B_API_KEY", self.api_key()),
            ("E2B_DOMAIN", self.domain.to_string()),
            ("SSL_CERT_FILE", self.certificates.bundle.display().to_string()),
            ("NODE_EXTRA_CA_CERTS", self.certificates.authority.display().to_string()),
        ];
        variables.iter().map(|(name, value)| Ok(format!("export {name}={}", shlex::try_quote(value)?))).collect()
    }

    pub fn tls(&self) -> TlsAcceptor {
        self.certificates.acceptor.clone()
    }

    pub(crate) fn client(&self) -> &Client {
        &self.gate.client
    }

    /// Some SDKs take only a key of this form.
    pub(crate) fn api_key(&self) -> String {
        format!("e2b_{}", self.key.derive("e2b key"))
    }

    /// Forty digits that stand for a request.
    pub(crate) fn secret_for(&self, request: &[u8]) -> String {
        self.key.derive(&format!("e2b request {}", hex::encode(request)))
    }

    /// It opens the commands and files of the sandbox that has this id in berth.
    pub(crate) fn access_token(&self, id: &str) -> String {
        self.key.derive(&format!("e2b access {id}"))
    }

    /// It opens that sandbox's ports.
    pub(crate) fn traffic_token(&self, id: &str) -> String {
        self.key.derive(&format!("e2b traffic {id}"))
    }
}
