//! Pulls by the OCI distribution specification.

mod login;

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig};
use ureq::{Agent, Body, ResponseExt};

use crate::digest::Digest;
use crate::error::{Error, check_digest};
use crate::oci::{Layer, MAX_DOCUMENT, Plan, parse};
use crate::options::Options;
use crate::reference::Reference;

const ACCEPT: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
const ATTEMPTS: u32 = 5;
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Registry<'a> {
    agent: Agent,
    image: &'a Reference,
    options: &'a Options,
    base: String,
    authorization: Mutex<Option<String>>,
    pub cancelled: AtomicBool,
}

/// The system's authorities, and those that Docker or Podman have for this registry.
fn authorities(registry: &str, options: &Options) -> RootCerts {
    let system = rustls_native_certs::load_native_certs().certs;
    let mut all: Vec<_> = system.iter().map(|certificate| Certificate::from_der(certificate).to_owned()).collect();
    let folders = options
        .certificate_folders
        .iter()
        .cloned()
        .chain(["/etc/docker/certs.d", "/etc/containers/certs.d"].map(PathBuf::from));
    let files =
        folders.flat_map(|folder| folder.join(registry).read_dir()).flatten().flatten().map(|entry| entry.path());
    for pem in files.filter(|path| path.extension().is_some_and(|kind| kind == "crt")).flat_map(std::fs::read) {
        all.extend(
            ureq::tls::parse_pem(&pem)
                .flatten()
                .filter_map(|item| if let PemItem::Certificate(found) = item { Some(found) } else { None }),
        );
    }
    if all.is_empty() { RootCerts::WebPki } else { RootCerts::new_with_certs(&all) }
}

impl<'a> Registry<'a> {
    pub fn new(image: &'a Reference, options: &'a Options) -> Self {
        let host = if image.registry == "docker.io" { "registry-1.docker.io" } else { &image.registry };
        let name = host.rsplit_once(':').filter(|(_, port)| !port.contains(']')).map_or(host, |(name, _)| name);
        let loopback = name == "localhost"
            || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
        let agent: Agent = Agent::config_builder()
            .http_status_as_error(false)
            .user_agent(concat!("berth/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(PATIENCE))
            .timeout_connect(Some(PATIENCE))
            .timeout_recv_response(Some(PATIENCE))
            .timeout_per_read(Some(PATIENCE))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .proxy(ureq::Proxy::try_from_env().filter(|_| !loopback))
            .tls_config(TlsConfig::builder().root_certs(authorities(&image.registry, options)).build())
            .build()
            .into();
        // Plain HTTP only where it is allowed and the server speaks no TLS; a bad certificate stays an error.
        let may_be_plain =
            loopback || options.insecure_registries.iter().any(|allowed| allowed.eq_ignore_ascii_case(host));
        let plain = may_be_plain
            && agent
                .get(format!("https://{host}/v2/"))
                .call()
                .is_err_and(|error| !error.to_string().contains("certificate"));
        let base = format!("{}://{host}/v2/{}", if plain { "http" } else { "https" }, image.repository);
        Self { agent, image, options, base, authorization: Mutex::new(None), cancelled: AtomicBool::new(false) }
    }

    fn unreachable(&self, why: impl std::fmt::Display) -> Error {
        let (registry, why) = (&self.image.registry, why.to_string());
        let remedy = if why.contains("certificate") {
            format!("put its authority in ~/.config/berth/certs.d/{registry}/ca.crt")
        } else {
            "check the name, the network and any proxy".into()
        };
        Error::Unreachable(registry.clone(), format!("{why}; {remedy}"))
    }

    /// A successful response, after logging in and after waiting out what may pass.
    fn get(&self, path: &str, from: u64) -> Result<Response<Body>, Error> {
        let (mut attempt, mut logged_in) = (0, false);
        loop {
            let mut request = self.agent.get(format!("{}/{path}", self.base)).header("Accept", ACCEPT);
            if from > 0 {
                request = request.header("Range", format!("bytes={from}-"));
            }
            if let Some(authorization) = &*self.authorization.lock() {
                request = request.header("Authorization", authorization);
            }
            let (why, asked_pause) = match request.call() {
                Ok(response) => {
                    let header =
                        |name| response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
                    match response.status().as_u16() {
                        200..300 => return Ok(response),
                        // A host that we were merely sent on to does not get to ask for the password.
                        401 if response.get_uri().to_string().starts_with(&self.base)
                            && !std::mem::replace(&mut logged_in, true) =>
                        {
                            let secure = self.base.starts_with("https");
                            *self.authorization.lock() = Some(login::answer(
                                &self.agent,
                                header("www-authenticate"),
                                self.image,
                                self.options,
                                secure,
                            )?);
                            continue;
                        }
                        401 | 403 => return Err(Error::Login(self.image.registry.clone())),
                        404 => return Err(Error::NotFound(self.image.to_string())),
                        408 | 429 | 500.. => (
                            format!("it answered {}", response.status()),
                            header("retry-after").parse().ok().map(Duration::from_secs),
                        ),
                        _ => return Err(self.unreachable(format!("it answered {}", response.status()))),
                    }
                }
                Err(ureq::Error::Io(error))
                    if matches!(error.raw_os_error(), Some(libc::ECONNRESET | libc::EPIPE))
                        || error.kind() == std::io::ErrorKind::UnexpectedEof =>
                {
                    (error.to_string(), None)
                }
                Err(error @ ureq::Error::Timeout(_)) if attempt == 0 => (error.to_string(), None),
                Err(error) => return Err(self.unreachable(error)),
            };
            attempt += 1;
            let pause = asked_pause.unwrap_or(Duration::from_millis(125) * (1 << attempt));
            if attempt == ATTEMPTS || pause > PATIENCE {
                return Err(self.unreachable(why));
            }
            std::thread::sleep(pause);
        }
    }

    fn document(&self, path: &str) -> Result<Vec<u8>, Error> {
        self.get(path, 0)?
            .body_mut()
            .with_config()
            .limit(MAX_DOCUMENT)
            .read_to_vec()
            .map_err(|error| self.unreachable(error))
    }

    pub fn plan(&self) -> Result<Plan, Error> {
        let version = self.image.digest.as_ref().map_or(self.image.tag.clone(), Digest::to_string);
        let manifest = self.document(&format!("manifests/{version}"))?;
        self.image.digest.iter().try_for_each(|digest| check_digest(digest, &Digest::of(&manifest)))?;
        Plan::resolve(parse(&manifest)?, |digest, is_manifest| {
            self.document(&format!("{}/{digest}", if is_manifest { "manifests" } else { "blobs" }))
        })
    }

    /// Fetches a layer into `file`, resuming where a connection is cut. `progress` gets the bytes so far.
    pub fn download(&self, layer: &Layer, mut file: File, progress: impl Fn(u64)) -> Result<File, Error> {
        let (mut have, mut best, mut failures, mut chunk) = (0, 0, 0, vec![0; 256 << 10]);
        while have < layer.size {
            let response = self.get(&format!("blobs/{}", layer.digest), have)?;
            if response.status() != 206 {
                have = file.rewind().map(|()| 0).map_err(Error::Write)?;
            }
            let mut body = response.into_body().into_reader().take(layer.size - have);
            while let Ok(count @ 1..) = body.read(&mut chunk) {
                if self.cancelled.load(Ordering::Relaxed) {
                    return Err(self.unreachable("the pull was cancelled"));
                }
                file.write_all(&chunk[..count]).map_err(Error::Write)?;
                have += count as u64;
                progress(have);
            }
            (failures, best) = if have > best { (0, have) } else { (failures + 1, best) };
            if failures == ATTEMPTS {
                return Err(self.unreachable(format!("layer {} keeps being cut short", layer.digest)));
            }
        }
        file.rewind().map(|()| file).map_err(Error::Write)
    }
}
