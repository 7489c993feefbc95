//! TLS for the hosts under the domain, from an authority that is kept in the home.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use berth_client::{Code, Error, Notes};
use berth_tls::Authority;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::server::{ClientHello, ResolvesServerCert};
use tokio_rustls::rustls::sign::CertifiedKey;
use tracing::warn;

pub struct Certificates {
    pub acceptor: TlsAcceptor,
    /// The authority's certificate.
    pub authority: PathBuf,
    /// That and the host's own authorities, for a client that takes one file in place of those.
    pub bundle: PathBuf,
}

/// A certificate is made for each connection, so none expires in a server that runs for years.
struct Issuer {
    authority: Authority,
    wildcard: String,
    provider: Arc<CryptoProvider>,
}

impl Certificates {
    pub fn new(notes: &Notes, domain: &str) -> Result<Self> {
        let [key_name, authority_name, bundle_name] =
            ["key", "pem", "bundle.pem"].map(|ending| format!("e2b.{domain}.{ending}"));
        let failed = |error| Error::new(Code::SystemError, error);
        let key = notes.read_or_make(&key_name, || Authority::new_key().map_err(failed))?;
        let authority = Authority::from_key(&key)
            .with_context(|| format!("{} is damaged; remove it and its .pem", notes.path(&key_name).display()))?
            .limited_to(domain);
        let own = notes.read_or_make(&authority_name, || Ok(authority.certificate_pem().map_err(failed)?.into()))?;
        notes.write(&bundle_name, bundle(&own)?.as_bytes())?;

        let provider = Arc::new(aws_lc_rs::default_provider());
        let issuer = Issuer { authority, wildcard: format!("*.{domain}"), provider: provider.clone() };
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(issuer));
        Ok(Self {
            acceptor: Arc::new(config).into(),
            authority: notes.path(&authority_name),
            bundle: notes.path(&bundle_name),
        })
    }
}

/// The server's own `SSL_CERT_FILE` may be an earlier bundle, so each certificate is taken once.
fn bundle(own: &[u8]) -> Result<String> {
    let system = rustls_native_certs::load_native_certs();
    tracing::debug!(errors = ?system.errors, "read the system's authorities");
    let mut all: BTreeSet<Vec<u8>> = system.certs.iter().map(|certificate| certificate.to_vec()).collect();
    all.insert(pem::parse(own).context("the authority's certificate is damaged; remove it")?.into_contents());
    Ok(all.into_iter().map(|certificate| pem::encode(&pem::Pem::new("CERTIFICATE", certificate))).collect())
}

impl Issuer {
    fn issue(&self) -> Result<CertifiedKey> {
        let (certificate, key) = self.authority.issue(&self.wildcard)?;
        Ok(CertifiedKey::from_der(vec![certificate], key, &self.provider)?)
    }
}

impl ResolvesServerCert for Issuer {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.issue().inspect_err(|error| warn!(%error, "cannot make a certificate")).ok().map(Arc::new)
    }
}

impl fmt::Debug for Issuer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.wildcard)
    }
}
