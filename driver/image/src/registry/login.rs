//! Credentials, from where Docker and Podman keep them, and the exchange that turns them into a header.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use docker_credential::{DockerCredential, get_credential, get_podman_credential};
use serde::Deserialize;
use ureq::Agent;

use crate::error::Error;
use crate::options::Options;
use crate::reference::Reference;

#[derive(Deserialize)]
struct Token {
    token: Option<String>,
    access_token: Option<String>,
}

fn credential(registry: &str, options: &Options) -> Option<DockerCredential> {
    let given = options.login.clone().map(|(user, password)| DockerCredential::UsernamePassword(user, password));
    let hub = (registry == "docker.io").then_some("https://index.docker.io/v1/");
    given.or_else(|| {
        hub.into_iter()
            .chain([registry])
            .find_map(|name| get_credential(name).or_else(|_| get_podman_credential(name)).ok())
    })
}

/// The `Authorization` header that answers a `WWW-Authenticate` one.
pub fn answer(
    agent: &Agent,
    challenge: &str,
    image: &Reference,
    options: &Options,
    secure: bool,
) -> Result<String, Error> {
    let refused = || Error::Login(image.registry.clone());
    let credential = credential(&image.registry, options);
    let basic = match &credential {
        Some(DockerCredential::UsernamePassword(user, password)) => {
            Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
        }
        _ => None,
    };
    let challenges = http_auth::parse_challenges(challenge).map_err(|_| refused())?;
    let Some(bearer) = challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer")) else {
        return basic.ok_or_else(refused);
    };
    let parameter = |name| {
        bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.to_unescaped())
    };
    // A registry that is reached by TLS does not get to send the password anywhere in the clear.
    let realm = parameter("realm").filter(|realm| !secure || realm.starts_with("https://")).ok_or_else(refused)?;
    let mut fields = vec![("scope", format!("repository:{}:pull", image.repository))];
    fields.extend(parameter("service").map(|service| ("service", service)));
    let response = match (credential, basic) {
        (Some(DockerCredential::IdentityToken(token)), _) => {
            fields.extend([
                ("grant_type", "refresh_token".into()),
                ("client_id", "berth".into()),
                ("refresh_token", token),
            ]);
            agent.post(&realm).send_form(fields)
        }
        (_, Some(basic)) => agent.get(&realm).query_pairs(fields).header("Authorization", basic).call(),
        (_, None) => agent.get(&realm).query_pairs(fields).call(),
    };
    let mut response = response.map_err(|error| Error::Unreachable(realm, error.to_string()))?;
    let body = response.status().is_success().then(|| response.body_mut().read_to_vec().ok()).flatten();
    let token = body
        .and_then(|body| serde_json::from_slice::<Token>(&body).ok())
        .and_then(|token| token.token.or(token.access_token));
    token.map(|token| format!("Bearer {token}")).ok_or_else(refused)
}
