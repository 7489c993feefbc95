//! Sends one image's blobs and its manifest to its registry.

use std::time::Duration;

use berth_model::text;
use tracing::debug;
use ureq::Body;
use ureq::http::{Request, Response};
use url::Url;

use super::http::{header, host, unreachable};
use super::pull::{MAX_LOGINS, MAX_REDIRECTS, Registry};
use crate::error::Error;
use crate::options::Options;
use crate::package::{Blob, MANIFEST_TYPE};
use crate::reference::Reference;

/// A registry may take long to check and store a large blob.
const TIMEOUT: Duration = Duration::from_secs(300);
const UPLOADS: u32 = 3;
/// How much of a refusal is quoted.
const MAX_COMPLAINT: usize = 300;

/// What a request carries, and its media type.
type Payload<'a> = Option<(&'a Blob, &'static str)>;

impl<'a> Registry<'a> {
    pub fn for_push(image: &'a Reference, options: &'a Options) -> Result<Self, Error> {
        Self::with(image, options, "pull,push", TIMEOUT)
    }

    /// One that the repository has is not sent again. An upload that was cut cannot be repeated, only begun anew.
    pub fn upload(&self, blob: &Blob) -> Result<(), Error> {
        for _ in 1..UPLOADS {
            match self.upload_once(blob) {
                Err(error @ Error::Unreachable(..)) => debug!(%error, "an upload begins anew"),
                done => return done,
            }
        }
        self.upload_once(blob)
    }

    fn upload_once(&self, blob: &Blob) -> Result<(), Error> {
        if self.send("HEAD", self.url(&format!("blobs/{}", blob.digest))?, None)?.status().is_success() {
            return Ok(());
        }
        let start = self.url("blobs/uploads/")?;
        let session = self.accepted(self.send("POST", start.clone(), None)?)?;
        let location =
            header(&session, "location").ok_or_else(|| unreachable(&start, "it names no place to upload to"))?;
        let mut place = start.join(location).map_err(|error| unreachable(&start, error))?;
        // Behind a proxy that ends TLS, a registry may name itself without it.
        if place.scheme() != start.scheme() && host(&place) == host(&start) {
            place = start.join(&place[url::Position::BeforePath..]).map_err(|error| unreachable(&start, error))?;
        }
        place.query_pairs_mut().append_pair("digest", &blob.digest.to_string());
        self.accepted(self.send("PUT", place, Some((blob, "application/octet-stream")))?).map(drop)
    }

    pub fn put_manifest(&self, manifest: &Blob) -> Result<(), Error> {
        let url = self.url(&format!("manifests/{}", self.image.tag))?;
        self.accepted(self.send("PUT", url, Some((manifest, MANIFEST_TYPE)))?).map(drop)
    }

    fn url(&self, path: &str) -> Result<Url, Error> {
        self.base.join(path).map_err(|error| unreachable(&self.base, error))
    }

    /// Logs in and follows redirects, as far as need be.
    fn send(&self, method: &str, mut url: Url, payload: Payload<'_>) -> Result<Response<Body>, Error> {
        let mut logins = 0;
        for _ in 0..MAX_REDIRECTS {
            let response = self.send_to(method, &url, payload)?;
            match (response.status().as_u16(), header(&response, "location")) {
                (401, _) if logins < MAX_LOGINS && url.origin() == self.base.origin() => {
                    logins += self.log_in(&response)?
                }
                (301 | 302 | 307 | 308, Some(location)) => {
                    url = url.join(location).map_err(|error| unreachable(&self.base, error))?
                }
                _ => return Ok(response),
            }
        }
        Err(unreachable(&self.base, "it redirects without end"))
    }

    fn send_to(&self, method: &str, url: &Url, payload: Payload<'_>) -> Result<Response<Body>, Error> {
        let head = || {
            let head = Request::builder().method(method);
            self.authorization_for(url).into_iter().fold(head, |head, value| head.header("Authorization", value))
        };
        match payload {
            None if method == "HEAD" => self.http.send(url, || Ok((head(), ()))),
            None => self.http.send(url, || Ok((head(), ""))),
            Some((blob, media_type)) => {
                self.http.send(url, || Ok((head().header("Content-Type", media_type), blob.contents()?)))
            }
        }
    }

    fn accepted(&self, mut response: Response<Body>) -> Result<Response<Body>, Error> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        if matches!(status.as_u16(), 401 | 403) {
            return Err(Error::Login(self.image.registry.clone()));
        }
        let body = response.body_mut().read_to_string().unwrap_or_else(|error| error.to_string());
        let complaint: String = text::plain(body.trim()).chars().take(MAX_COMPLAINT).collect();
        let why =
            format!("it refused the push with {status} ({complaint}); check that it takes this repository and tag");
        Err(Error::Unreachable(self.image.registry.clone(), why))
    }
}
