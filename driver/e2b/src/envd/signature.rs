//! Signed URLs, each of which opens one path of one sandbox for reading or for writing.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use berth_serving::is_same_secret;
use ring::digest::{SHA256, digest};
use serde::Deserialize;

use crate::error::{Answer, Kind};
use crate::front::Front;
use crate::hosted::Hosted;

pub const READ: &str = "read";
pub const WRITE: &str = "write";

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Query {
    pub path: Option<String>,
    pub username: Option<String>,
    pub signature: Option<String>,
    signature_expiration: Option<i64>,
}

impl Query {
    fn is_signed_with(&self, token: &str, operation: &str) -> bool {
        let (path, user) = (self.path.as_deref().unwrap_or(""), self.username.as_deref().unwrap_or(""));
        let expiry = self.signature_expiration.map(|seconds| format!(":{seconds}")).unwrap_or_default();
        let hash = digest(&SHA256, format!("{path}:{operation}:{user}:{token}{expiry}").as_bytes());
        // Some SDKs leave a `+` in the URL as it is.
        let guess = self.signature.as_deref().unwrap_or("").replace(' ', "+");
        is_same_secret(&format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(hash)), guess.as_bytes())
    }

    /// Without an id, only the signature tells the sandbox. It blocks.
    fn find_signer(&self, front: &Front, id: Option<String>, operation: &str) -> Answer<Hosted> {
        let is_signer = |hosted: &Hosted| self.is_signed_with(&front.access_token(hosted.sandbox.id()), operation);
        let signer = match id {
            Some(id) => Some(Hosted::find(front.client(), &id)?).filter(is_signer),
            None => {
                let names = front.client().names()?;
                names.iter().filter_map(|name| Hosted::find(front.client(), &name.to_string()).ok()).find(is_signer)
            }
        };
        signer.ok_or_else(|| Kind::Unauthenticated.because("the signature is wrong, or its sandbox is gone; sign anew"))
    }
}

pub async fn signer(front: &Arc<Front>, id: Option<&str>, query: &Query, operation: &'static str) -> Answer<Hosted> {
    // With one, the signed text could be divided in another way.
    if query.signature.is_none() || query.username.as_ref().is_some_and(|name| name.contains(':')) {
        return Err(Kind::Unauthenticated.because("this URL is not signed; get one from download_url or upload_url"));
    }
    let (shared, id, signed) = (front.clone(), id.map(String::from), query.clone());
    let place = front.searches.clone().acquire_owned().await.map_err(std::io::Error::other)?;
    let search = async move || {
        let _place = place;
        Ok(signed.find_signer(&shared, id, operation))
    };
    let hosted = front.gate.threads.run(search).await??;
    if query.signature_expiration.is_some_and(|expiry| expiry < jiff::Timestamp::now().as_second()) {
        return Err(Kind::Unauthenticated.because("signature is already expired"));
    }
    Ok(hosted)
}
