//! Takes a request apart. Whatever is wrong with it is told as any other failure is.

use std::fmt::Display;
use std::str::FromStr;

use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, FromRequestParts, RawPathParams, Request};
use axum::http::request::Parts;
use berth_client::{Code, Error, Name, Result, Sandbox};
use serde::de::DeserializeOwned;

use super::access::Caller;
use super::error::{Answer, Failure};
use super::state::Api;

pub const SANDBOX_ID: &str = "berth-sandbox-id";
const MAX_JSON: usize = 4 << 20;

pub fn parse<T: FromStr<Err: Display>>(field: &str, text: &str) -> Result<T> {
    text.parse().map_err(|error| Error::invalid(format!("{field}: {error}")))
}

pub async fn whole_body(body: Body) -> Result<Bytes> {
    let bytes = axum::body::to_bytes(body, MAX_JSON).await;
    bytes.map_err(|error| Error::invalid(format!("cannot read the body ({error}); send at most 4 MiB")))
}

/// A body of JSON. None at all counts as an empty object.
pub struct Fields<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Api> for Fields<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &Api) -> Answer<Self> {
        let bytes = whole_body(request.into_body()).await?;
        let json = if bytes.is_empty() { b"{}" } else { bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes) };
        let invalid =
            |why: &dyn Display| Error::invalid(format!("the body: {why}; GET /v1/openapi.json has its fields"));
        // serde would take a list for the fields in their order.
        if !json.trim_ascii_start().starts_with(b"{") {
            return Err(invalid(&"it is no JSON object").into());
        }
        let mut reader = serde_json::Deserializer::from_slice(json);
        let fields = serde_path_to_error::deserialize(&mut reader).map_err(|error| invalid(&error))?;
        reader.end().map_err(|error| invalid(&error))?;
        Ok(Self(fields))
    }
}

pub struct Query<T>(pub T);

impl<T: DeserializeOwned> FromRequestParts<Api> for Query<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &Api) -> Answer<Self> {
        let reader = serde_html_form::Deserializer::from_bytes(parts.uri.query().unwrap_or("").as_bytes());
        let invalid = |error| Error::invalid(format!("the query: {error}; GET /v1/openapi.json has its parameters"));
        Ok(Self(serde_path_to_error::deserialize(reader).map_err(invalid)?))
    }
}

async fn segment<T: FromStr<Err: Display>>(parts: &mut Parts, is_wanted: fn(&str) -> bool) -> Result<T> {
    let segments = RawPathParams::from_request_parts(parts, &()).await.map_err(Error::invalid)?;
    let (name, text) =
        segments.iter().find(|(name, _)| is_wanted(name)).ok_or(Error::invalid("the path is incomplete"))?;
    parse(name, text)
}

/// The part of the path that is not a sandbox's name.
pub struct Segment<T>(pub T);

impl<T: FromStr<Err: Display>> FromRequestParts<Api> for Segment<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &Api) -> Answer<Self> {
        Ok(Self(segment(parts, |name| name != "sandbox").await?))
    }
}

/// The sandbox's name in the path, whatever has that.
pub struct SandboxName(pub Name);

impl FromRequestParts<Api> for SandboxName {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &Api) -> Answer<Self> {
        Ok(Self(segment(parts, |name| name == "sandbox").await?))
    }
}

/// The sandbox in the path, which is there, is the one that the caller means, and is open to that caller.
pub struct Target {
    pub api: Api,
    pub caller: Caller,
    pub sandbox: Sandbox,
}

impl FromRequestParts<Api> for Caller {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &Api) -> Answer<Self> {
        let caller = parts.extensions.get().copied();
        Ok(caller.ok_or_else(|| Error::new(Code::Unauthenticated, "the caller is unknown"))?)
    }
}

impl FromRequestParts<Api> for Target {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Answer<Self> {
        let caller = Caller::from_request_parts(parts, api).await?;
        let SandboxName(name) = SandboxName::from_request_parts(parts, api).await?;
        let sandbox = api.client.open(&name).map_err(|error| with_expiry(api, error))?;
        if parts.headers.get(SANDBOX_ID).is_some_and(|id| id != sandbox.id()) {
            let why = format!("that sandbox has been removed, and another has the name {name} now");
            return Err(Error::new(Code::NoSuchSandbox, why).into());
        }
        if caller.is_remote() {
            api.permits.check_shares(&api.client.home().sandbox(&name).spec()?.options)?;
        }
        Ok(Self { api: api.clone(), caller, sandbox })
    }
}

/// Says so if the sandbox that is missing has removed itself.
fn with_expiry(api: &Api, error: Error) -> Error {
    let Error::NoSuchSandbox(name) = &error else { return error };
    match api.client.home().expiry_of(name) {
        Ok(Some(when)) => {
            Error::new(error.code(), format!("there is no sandbox {name}: one of that name removed itself {when}"))
        }
        Ok(None) => error,
        Err(unreadable) => unreadable,
    }
}

impl Target {
    pub fn name(&self) -> &Name {
        self.sandbox.name()
    }

    /// Does `work` with the sandbox. If that has expired by suspending itself, it is woken for it.
    pub async fn awake<T, F: Future<Output = Result<T>>>(&mut self, work: impl Fn(Sandbox) -> F) -> Result<T> {
        loop {
            let error = match work(self.sandbox.clone()).await {
                Ok(done) => return Ok(done),
                Err(error) => error,
            };
            if !matches!(error.code(), Code::NotRunning | Code::Stale | Code::ChannelLost | Code::Disconnected) {
                return Err(error);
            }
            let (api, sandbox) = (self.api.clone(), self.sandbox.clone());
            let wake = async move || {
                let is_suspended = api.client.home().sandbox(sandbox.name()).is_suspended();
                let _place = if is_suspended { Some(api.admission.admit_again(sandbox.name()).await?) } else { None };
                api.client.wake_after(&sandbox, error).await?;
                api.client.open(sandbox.name())
            };
            let woken = self.api.threads.run(wake).await?;
            if woken.id() != self.sandbox.id() {
                return Err(Error::NoSuchSandbox(self.name().clone()));
            }
            self.sandbox = woken;
        }
    }
}
