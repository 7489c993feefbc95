//! Fetches one image's documents and layers from its registry.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use tracing::debug;
use ureq::Body;
use ureq::http::{Request, Response};
use url::Url;

use super::http::{ATTEMPTS, Http, TIMEOUT, header, host, unexpected, unreachable};
use super::login::Login;
use super::proxy::is_loopback;
use crate::digest::Digest;
use crate::error::{Error, check_digest};
use crate::oci::{Layer, MAX_DOCUMENT, Plan, parse};
use crate::options::Options;
use crate::reference::Reference;
use crate::tls::Certificates;

const ACCEPT: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
const SYSTEM_CERTIFICATES: [&str; 2] = ["/etc/docker/certs.d", "/etc/containers/certs.d"];
pub(super) const MAX_REDIRECTS: usize = 10;
/// For one request. A token may expire while that waits its turn.
pub(super) const MAX_LOGINS: u32 = 3;

pub struct Registry<'a> {
    pub(super) http: Http,
    pub(super) image: &'a Reference,
    options: &'a Options,
    /// Of the repository, ending in a slash.
    pub(super) base: Url,
    authorization: Mutex<Option<String>>,
    actions: &'static str,
}

/// Plain HTTP is used only where it is allowed and the server speaks no TLS. A bad certificate stays an error.
fn speaks_only_plain(http: &Http, root: &Url) -> Result<bool, Error> {
    let Err(error) = http.send_once(root, Request::builder(), ())? else { return Ok(false) };
    Ok(!error.to_string().to_lowercase().contains("certificate"))
}

impl<'a> Registry<'a> {
    pub fn new(image: &'a Reference, options: &'a Options) -> Result<Self, Error> {
        Self::with(image, options, "pull", TIMEOUT)
    }

    pub(super) fn with(
        image: &'a Reference,
        options: &'a Options,
        actions: &'static str,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let name = if image.registry == "docker.io" { "registry-1.docker.io" } else { &image.registry };
        let url = |scheme: &str, path: &str| {
            let parsed = Url::parse(&format!("{scheme}://{name}/v2/{path}"));
            parsed.map_err(|_| Error::Name(image.to_string(), "its registry is no valid host and port"))
        };
        let folders = options.certificate_folders.iter().cloned().chain(SYSTEM_CERTIFICATES.map(PathBuf::from));
        let http = Http::new(&Certificates::in_folders(folders.map(|folder| folder.join(&image.registry))), timeout)?;
        let root = url("https", "")?;
        let is_listed = options.insecure_registries.iter().any(|allowed| allowed.eq_ignore_ascii_case(name));
        let plain = (is_loopback(&root) || is_listed) && speaks_only_plain(&http, &root)?;
        let base = url(if plain { "http" } else { "https" }, &format!("{}/", image.repository))?;
        Ok(Self { http, image, options, base, authorization: Mutex::new(None), actions })
    }

    /// The token goes only to the registry's own scheme, host and port.
    pub(super) fn authorization_for(&self, url: &Url) -> Option<String> {
        self.authorization.lock().clone().filter(|_| url.origin() == self.base.origin())
    }

    /// Answers a 401, and returns how many of a request's logins that has used up.
    pub(super) fn log_in(&self, refusal: &Response<Body>) -> Result<u32, Error> {
        let secure = self.base.scheme() == "https";
        let login = Login { http: &self.http, image: self.image, options: self.options, secure, actions: self.actions };
        let answer = login.answer(refusal)?;
        // A password does not expire, so it gets one try.
        let used = if answer.starts_with("Basic") { MAX_LOGINS } else { 1 };
        *self.authorization.lock() = Some(answer);
        Ok(used)
    }

    pub fn cancel(&self) {
        self.http.cancelled.store(true, Ordering::Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.http.check_wanted().is_err()
    }

    /// A successful response, after logging in if need be.
    fn get(&self, path: &str, from: u64) -> Result<Response<Body>, Error> {
        let mut logins = 0;
        loop {
            let (url, response) = self.follow(path, from)?;
            let status = response.status();
            match status.as_u16() {
                200..300 => return Ok(response),
                // A host that we were merely sent on to does not get to ask for the password.
                401 | 403 | 404 if url.origin() != self.base.origin() => {
                    let why =
                        format!("{} redirects there, and it answered {status}; tell its operator", self.image.registry);
                    return Err(Error::Unreachable(host(&url).into(), why));
                }
                401 if logins < MAX_LOGINS => logins += self.log_in(&response)?,
                401 | 403 => return Err(Error::Login(self.image.registry.clone())),
                404 => return Err(Error::NotFound(self.image.to_string())),
                _ => return Err(unexpected(&url, status)),
            }
        }
    }

    /// Follows redirects.
    fn follow(&self, path: &str, from: u64) -> Result<(Url, Response<Body>), Error> {
        let mut url = self.base.join(path).map_err(|error| unreachable(&self.base, error))?;
        for _ in 0..MAX_REDIRECTS {
            let mut headers = vec![("Accept", ACCEPT.to_owned())];
            if from > 0 {
                headers.push(("Range", format!("bytes={from}-")));
            }
            if let Some(authorization) = self.authorization_for(&url) {
                headers.push(("Authorization", authorization));
            }
            let response = self.http.get(&url, &headers)?;
            match header(&response, "location").filter(|_| response.status().is_redirection()) {
                Some(location) => url = url.join(location).map_err(|error| unreachable(&self.base, error))?,
                None => return Ok((url, response)),
            }
        }
        Err(unreachable(&self.base, "it redirects without end"))
    }

    fn document(&self, path: &str) -> Result<Vec<u8>, Error> {
        let mut response = self.get(path, 0)?;
        response
            .body_mut()
            .with_config()
            .limit(MAX_DOCUMENT)
            .read_to_vec()
            .map_err(|error| unreachable(&self.base, error))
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
        let mut have = 0;
        let mut furthest = 0;
        let mut failures = 0;
        while have < layer.size {
            let response = self.get(&format!("blobs/{}", layer.digest), have)?;
            if response.status() != 206 {
                have = file.rewind().map(|()| 0).map_err(Error::Write)?;
            }
            let body = response.into_body().into_reader().take(layer.size - have);
            self.receive(body, &mut file, |count| {
                have += count;
                progress(have);
            })?;
            failures = if have > furthest { 0 } else { failures + 1 };
            furthest = furthest.max(have);
            if failures == ATTEMPTS {
                return Err(unreachable(&self.base, format!("layer {} keeps being cut short", layer.digest)));
            }
        }
        file.rewind().map(|()| file).map_err(Error::Write)
    }

    /// Goes on until `body` ends or is cut.
    fn receive(&self, mut body: impl Read, file: &mut File, mut received: impl FnMut(u64)) -> Result<(), Error> {
        let mut chunk = vec![0; 256 << 10];
        while let Ok(count @ 1..) = body.read(&mut chunk).inspect_err(|error| debug!(%error, "a download was cut")) {
            self.http.check_wanted()?;
            file.write_all(&chunk[..count]).map_err(Error::Write)?;
            received(count as u64);
        }
        Ok(())
    }
}
