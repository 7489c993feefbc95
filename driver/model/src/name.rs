//! The name of a sandbox or a snapshot.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const MAX_LEN: usize = 63;

/// It is safe in a path, a host name and a shell.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

#[derive(Debug, thiserror::Error)]
#[error("a name is up to 63 letters, digits, '_', '.' or '-', and begins with a letter or digit")]
pub struct BadName;

impl TryFrom<String> for Name {
    type Error = BadName;

    fn try_from(text: String) -> Result<Self, BadName> {
        let plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
        let begins_well = text.starts_with(|c: char| c.is_ascii_alphanumeric());
        if plain && begins_well && text.len() <= MAX_LEN { Ok(Self(text)) } else { Err(BadName) }
    }
}

impl FromStr for Name {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Self, BadName> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
