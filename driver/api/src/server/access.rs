//! Who calls, and whether they may.

use std::path::Path;

use anyhow::{Context, bail};
use axum::http::HeaderMap;
use axum::http::header::{AUTHORIZATION, ORIGIN};
use berth_client::{Code, Error, Result, user_input};
use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;

const KEY_VARIABLE: &str = "BERTH_API_KEY";
const SHORTEST_KEY: usize = 16;

/// Its digest, so that a comparison takes as long whatever a guess's length is.
#[derive(Clone, Copy)]
pub struct Key(ring::digest::Digest);

impl Key {
    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        let remedy = format!("put one in {KEY_VARIABLE} or --key-file, such as the output of `openssl rand -hex 32`");
        let text = match file {
            Some(path) => {
                user_input::read(path).map_err(|error| anyhow::anyhow!("cannot read the key in {error}; {remedy}"))?
            }
            None => std::env::var(KEY_VARIABLE).ok().with_context(|| format!("--listen needs a key; {remedy}"))?,
        };
        let key = text.trim();
        if key.len() < SHORTEST_KEY || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            bail!("a key is {SHORTEST_KEY} or more letters, digits and signs, with no space; {remedy}");
        }
        Ok(Self(digest(&SHA256, key.as_bytes())))
    }

    fn is(&self, guess: &str) -> bool {
        digest(&SHA256, guess.as_bytes()).as_ref().ct_eq(self.0.as_ref()).into()
    }
}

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
            Some((scheme, guess)) if scheme.eq_ignore_ascii_case("bearer") && key.is(guess.trim()) => Ok(()),
            _ => Err(Error::new(
                Code::Unauthenticated,
                format!(
                    "the key is missing or wrong; send `Authorization: Bearer KEY`, or set {KEY_VARIABLE} for an SDK"
                ),
            )),
        }
    }
}
