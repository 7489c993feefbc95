//! A SHA-256, as OCI writes it.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        ring::digest::digest(&ring::digest::SHA256, bytes).into()
    }

    /// For the disk that it names.
    pub(crate) fn uuid(&self) -> [u8; 16] {
        std::array::from_fn(|index| self.hex().as_bytes()[index])
    }

    pub fn hex(&self) -> &str {
        &self.0["sha256:".len()..]
    }
}

impl From<ring::digest::Digest> for Digest {
    fn from(sum: ring::digest::Digest) -> Self {
        Self(format!("sha256:{}", hex::encode(sum)))
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        let valid = text
            .strip_prefix("sha256:")
            .is_some_and(|hex| hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()));
        if valid { Ok(Self(text.to_ascii_lowercase())) } else { Err("a digest is no SHA-256") }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
