//! The exchange that turns a login into a header.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use docker_credential::DockerCredential;
use serde::Deserialize;
use ureq::Body;
use ureq::http::{Request, Response};
use url::Url;

use super::credentials;
use super::http::{Http, header, unexpected, unreachable};
use crate::error::Error;
use crate::options::Options;
use crate::reference::Reference;

const MAX_REDIRECTS: usize = 5;

#[derive(Deserialize)]
struct Token {
    token: Option<String>,
    access_token: Option<String>,
}

pub struct Login<'a> {
    pub http: &'a Http,
    pub image: &'a Reference,
    pub options: &'a Options,
    /// Whether the registry is reached by TLS.
    pub secure: bool,
    /// What is to be done with the repository, as a scope lists it.
    pub actions: &'static str,
}

fn basic(credential: Option<&DockerCredential>) -> Option<String> {
    let DockerCredential::UsernamePassword(user, password) = credential? else { return None };
    Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
}

impl Login<'_> {
    fn refused(&self) -> Error {
        Error::Login(self.image.registry.clone())
    }

    /// The `Authorization` header that answers a 401.
    pub fn answer(&self, refusal: &Response<Body>) -> Result<String, Error> {
        let credential = match self.options.login.clone() {
            Some((user, password)) => Some(DockerCredential::UsernamePassword(user, password)),
            None => credentials::find(self.image),
        };
        let headers = refusal.headers().get_all("www-authenticate");
        let mut challenges =
            headers.iter().flat_map(|value| value.to_str()).flat_map(http_auth::parse_challenges).flatten();
        let Some(bearer) = challenges.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer")) else {
            return basic(credential.as_ref()).ok_or_else(|| self.refused());
        };
        let parameter = |name| {
            bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.to_unescaped())
        };
        let realm: Url = parameter("realm").and_then(|realm| realm.parse().ok()).ok_or_else(|| self.refused())?;
        if self.secure && realm.scheme() != "https" {
            let why = "it asks for the login over plain HTTP, though it speaks TLS itself; tell its operator";
            return Err(Error::Unreachable(self.image.registry.clone(), why.into()));
        }
        // After a redirect it may ask for another repository's.
        let own_scope = format!("repository:{}:{}", self.image.repository, self.actions);
        let mut fields: Vec<_> =
            parameter("scope").filter(|asked| *asked != own_scope).map(|asked| ("scope", asked)).into_iter().collect();
        fields.push(("scope", own_scope));
        fields.extend(parameter("service").map(|service| ("service", service)));
        self.read_token(&realm, self.request_token(&realm, fields, credential)?)
    }

    fn request_token(
        &self,
        realm: &Url,
        mut fields: Vec<(&str, String)>,
        credential: Option<DockerCredential>,
    ) -> Result<Response<Body>, Error> {
        if let Some(DockerCredential::IdentityToken(token)) = credential {
            fields.extend([
                ("grant_type", "refresh_token".into()),
                ("client_id", "berth".into()),
                ("refresh_token", token),
            ]);
            let form = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
            let head = || Request::builder().method("POST").header("Content-Type", "application/x-www-form-urlencoded");
            return self.http.send(realm, || Ok((head(), form.as_str())));
        }
        let mut url = realm.clone();
        url.query_pairs_mut().extend_pairs(fields);
        for _ in 0..MAX_REDIRECTS {
            let password = basic(credential.as_ref()).filter(|_| url.origin() == realm.origin());
            let response = self.http.get(&url, password.map(|password| ("Authorization", password)).as_slice())?;
            match header(&response, "location").filter(|_| response.status().is_redirection()) {
                Some(location) => url = url.join(location).map_err(|error| unreachable(realm, error))?,
                None => return Ok(response),
            }
        }
        Err(unreachable(realm, "it redirects without end"))
    }

    fn read_token(&self, realm: &Url, mut response: Response<Body>) -> Result<String, Error> {
        match response.status().as_u16() {
            200..300 => {}
            400 | 401 | 403 => return Err(self.refused()),
            _ => return Err(unexpected(realm, response.status())),
        }
        let body = response.body_mut().read_to_vec().map_err(|error| unreachable(realm, error))?;
        let token = serde_json::from_slice(&body)
            .ok()
            .and_then(|Token { token, access_token }| token.filter(|token| !token.is_empty()).or(access_token));
        token.map(|token| format!("Bearer {token}")).ok_or_else(|| unreachable(realm, "its answer holds no token"))
    }
}
