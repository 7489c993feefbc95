//! Makes a change safe to ask for again.
//!
//! A request with a key has a receipt in the home. Its handler notes there when it begins, having seen that the change
//! is still to be made, and so a later try can tell its own work from another's.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use berth_client::receipts::{Progress, Receipt};
use berth_client::{Code, Error, Name, Result, random};
use ring::digest::{SHA256, digest};
use tracing::warn;

use super::error::Answer;
use super::extract::whole_body;
use super::state::Api;

pub const KEY: &str = "idempotency-key";

/// One try at a change.
#[derive(Clone)]
pub struct Attempt {
    /// A digest of the request, its key included.
    pub request: String,
    /// An earlier try has begun, and its server has died.
    pub was_begun: bool,
    receipt: Option<Arc<Receipt>>,
}

impl Attempt {
    pub fn begin(&self) -> Result {
        self.note(None)
    }

    fn note(&self, answer: Option<(u16, String)>) -> Result {
        let progress = Progress { request: self.request.clone(), answer };
        self.receipt.iter().try_for_each(|receipt| receipt.note(&progress))
    }

    /// `found` is what is to be removed. Returns it, unless an earlier try has removed it.
    pub fn begin_removal<T>(&self, found: Result<T>) -> Result<Option<T>> {
        use Code::*;
        match found {
            Ok(found) => self.begin().map(|()| Some(found)),
            Err(error) => match error.code() {
                NoSuchSandbox | NoSuchSnapshot | NoSuchVolume | NoSuchImage | NoSuchProcess | NoSuchFile
                    if self.was_begun =>
                {
                    Ok(None)
                }
                _ => Err(error),
            },
        }
    }

    /// Tells whether the thing of that name is still to be made.
    pub fn begin_making(&self, name: &Name, exists: bool) -> Result<bool> {
        if !exists {
            return self.begin().map(|()| true);
        }
        if self.was_begun { Ok(false) } else { Err(Error::NameTaken(name.clone())) }
    }

    /// For a sandbox that has not been given one. With a key it is the same at each try.
    pub fn new_name(&self) -> Result<Name> {
        let digits = if self.receipt.is_some() { self.request[..12].into() } else { random::hex::<6>() };
        Ok(format!("berth-{digits}").parse()?)
    }
}

fn hash(parts: &[&[u8]]) -> String {
    hex::encode(digest(&SHA256, &parts.join(&0)))
}

pub fn key_digest(headers: &HeaderMap) -> Option<String> {
    headers.get(KEY).filter(|key| !key.is_empty()).map(|key| hash(&[key.as_bytes()]))
}

/// Serves a change to its end, even if its caller leaves.
pub async fn once(State(api): State<Api>, request: Request, next: Next) -> Answer<Response> {
    let (parts, body) = request.into_parts();
    let body = whole_body(body).await?;
    let receipt_name = key_digest(&parts.headers);
    let line = format!("{} {} {receipt_name:?}", parts.method, parts.uri);
    let digest = hash(&[line.as_bytes(), &body]);
    let receipts = api.client.home().receipts();
    let serve = async move || {
        let mut attempt = Attempt { request: digest, was_begun: false, receipt: None };
        if let Some(name) = receipt_name {
            let (receipt, earlier) = receipts.open(&name)?;
            match earlier {
                Some(earlier) if earlier.request != attempt.request => {
                    return Err(Error::new(Code::KeyReused, "that key was used for another request; send a new one"));
                }
                Some(Progress { answer: Some((status, body)), .. }) => return stored(status, body),
                earlier => attempt.was_begun = earlier.is_some(),
            }
            attempt.receipt = Some(Arc::new(receipt));
        }
        let mut request = Request::from_parts(parts, Body::from(body));
        request.extensions_mut().insert(attempt.clone());
        conclude(&attempt, next.run(request).await).await
    };
    Ok(api.threads.run(serve).await?)
}

fn stored(status: u16, body: String) -> Result<Response> {
    let status = StatusCode::from_u16(status).map_err(|error| Error::new(Code::Damaged, error))?;
    Ok(if body.is_empty() {
        status.into_response()
    } else {
        (status, [(CONTENT_TYPE, "application/json")], body).into_response()
    })
}

/// A failure is not kept, so the next try starts afresh.
async fn conclude(attempt: &Attempt, response: Response) -> Result<Response> {
    let Some(receipt) = &attempt.receipt else { return Ok(response) };
    let (parts, body) = response.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX).await.map_err(std::io::Error::other)?;
    let noted = if parts.status.is_success() {
        attempt.note(Some((parts.status.as_u16(), String::from_utf8_lossy(&body).into())))
    } else if attempt.was_begun {
        Ok(())
    } else {
        receipt.clear()
    };
    if let Err(error) = noted {
        warn!(%error, "cannot keep the answer to a request with a key");
    }
    Ok(Response::from_parts(parts, body.into()))
}
