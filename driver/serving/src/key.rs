//! The key that a caller over TCP has to show.

use std::path::Path;

use anyhow::{Result, anyhow, bail};
use berth_client::{Notes, random, user_input};
use ring::digest::{Digest, SHA256, digest};
use ring::hmac;
use subtle::ConstantTimeEq;

pub const KEY_VARIABLE: &str = "BERTH_API_KEY";
const SHORTEST_KEY: usize = 16;
const OWN_KEY: &str = "api.key";

/// Its digest.
#[derive(Clone, Copy)]
pub struct Key(Digest);

/// It takes as long whatever a guess is, and whatever its length.
pub fn is_same_secret(secret: &str, guess: &[u8]) -> bool {
    Key::of(secret).is(guess)
}

impl Key {
    fn of(text: &str) -> Self {
        Self(digest(&SHA256, text.as_bytes()))
    }

    /// The operator's. If there is none, it is one that is made and kept in `fallback`.
    pub fn load(file: Option<&Path>, fallback: Option<Notes>) -> Result<Self> {
        let remedy = format!("put one in {KEY_VARIABLE} or --key-file, such as the output of `openssl rand -hex 32`");
        let read =
            |path: &Path| user_input::read(path).map_err(|error| anyhow!("cannot read the key in {error}; {remedy}"));
        let text = match (file, std::env::var_os(KEY_VARIABLE), fallback) {
            (Some(path), ..) => read(path)?,
            (None, Some(text), _) => text.to_string_lossy().into(),
            (None, None, Some(notes)) => {
                notes.read_or_make(OWN_KEY, || Ok(random::hex::<32>().into()))?;
                read(&notes.path(OWN_KEY))?
            }
            (None, None, None) => bail!("--listen needs a key; {remedy}"),
        };
        let key = text.trim();
        if key.len() < SHORTEST_KEY || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            bail!("a key is {SHORTEST_KEY} or more letters, digits and signs, with no space; {remedy}");
        }
        Ok(Self::of(key))
    }

    pub fn is(&self, guess: &[u8]) -> bool {
        digest(&SHA256, guess).as_ref().ct_eq(self.0.as_ref()).into()
    }

    /// A secret of 40 hexadecimal digits, which tells nothing of the key or of that for another purpose.
    pub fn derive(&self, purpose: &str) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.0.as_ref());
        hex::encode(&hmac::sign(&key, purpose.as_bytes()).as_ref()[..20])
    }
}
