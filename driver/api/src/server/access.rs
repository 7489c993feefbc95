//! Who calls, and whether they may.

use axum::http::HeaderMap;
use axum::http::header::{AUTHORIZATION, ORIGIN};
use berth_client::{Code, Error, Result};
use berth_serving::{KEY_VARIABLE, Key};

#[derive(Clone, Copy)]
pub enum Caller {
    /// The host's user, on the Unix socket.
    Local,
    /// Anyone over TCP, who has to show this key.
    Remote(Key),
}

impl Caller {
    pub fn is_remote(&self) -> bool {
        matches!(self, Self::Remote(_))
    }

    pub fn check(&self, headers: &HeaderMap) -> Result {
        if headers.contains_key(ORIGIN) || headers.contains_key("sec-fetch-site") {
            return Err(Error::new(Code::NotAllowed, "this request comes from a browser; call the API from a program"));
        }
        let Self::Remote(key) = self else { return Ok(()) };
        let credentials = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        match credentials {
            Some((scheme, guess)) if scheme.eq_ignore_ascii_case("bearer") && key.is(guess.trim().as_bytes()) => Ok(()),
            _ => Err(Error::new(
                Code::Unauthenticated,
                format!(
                    "the key is missing or wrong; send `Authorization: Bearer KEY`, or set {KEY_VARIABLE} for an SDK"
                ),
            )),
        }
    }
}
