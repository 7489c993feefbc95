//! Whom a TLS connection trusts, and whom it claims to be.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tracing::{debug, warn};

use crate::error::{Error, at};

/// Files in PEM.
#[derive(Debug, Default)]
pub struct Certificates {
    /// Beside the system's.
    pub authorities: Vec<PathBuf>,
    pub identity: Option<Identity>,
}

#[derive(Debug)]
pub struct Identity {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

fn unusable(path: &Path, why: impl std::fmt::Display) -> Error {
    at(path)(io::Error::other(format!("it cannot be used for TLS ({why}); mend it or remove it")))
}

fn read_pem(path: &Path) -> Result<Vec<u8>, Error> {
    let text = std::fs::read(path).map_err(at(path))?;
    Ok(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).into())
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    berth_tls::certificates(&read_pem(path)?).map_err(|why| unusable(path, why))
}

impl Certificates {
    /// As Docker reads its `certs.d`: each `.crt` is an authority, and a `.cert` goes with the `.key` of its name.
    pub fn in_folders(folders: impl Iterator<Item = PathBuf>) -> Self {
        let mut found = Self::default();
        for folder in folders {
            let entries = berth_store::files::entries(&folder).unwrap_or_else(|error| {
                warn!(%error, "cannot read a registry's certificates");
                Vec::new()
            });
            let mut paths: Vec<_> = entries.into_iter().map(|entry| entry.path).collect();
            paths.sort();
            for path in paths {
                match path.extension().and_then(|extension| extension.to_str()) {
                    Some("crt") => found.authorities.push(path),
                    Some("cert") if found.identity.is_none() => {
                        found.identity = Some(Identity { key: path.with_extension("key"), certificate: path });
                    }
                    _ => {}
                }
            }
        }
        found
    }

    pub fn client_config(&self) -> Result<Arc<ClientConfig>, Error> {
        let config = berth_tls::client(self.trusted(), rustls::crypto::aws_lc_rs::default_provider().into())
            .map_err(|error| Error::Unreachable("a server over TLS".into(), error.to_string()))?;
        let Some(Identity { certificate, key }) = &self.identity else {
            return Ok(config.with_no_client_auth().into());
        };
        let secret = PrivateKeyDer::from_pem_slice(&read_pem(key)?).map_err(|error| unusable(key, error))?;
        Ok(config
            .with_client_auth_cert(read_certificates(certificate)?, secret)
            .map_err(|error| unusable(key, error))?
            .into())
    }

    fn trusted(&self) -> Vec<CertificateDer<'static>> {
        let system = rustls_native_certs::load_native_certs();
        debug!(errors = ?system.errors, "read the system's authorities");
        let mut trusted = system.certs;
        for path in &self.authorities {
            match read_certificates(path) {
                Ok(certificates) => trusted.extend(certificates),
                Err(error) => warn!("{error}"),
            }
        }
        trusted
    }
}
