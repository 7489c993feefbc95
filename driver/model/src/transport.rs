//! TCP or UDP.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Transport {
    #[default]
    Tcp,
    Udp,
}

impl Transport {
    /// Takes any `/tcp` or `/udp` off the end of `text`.
    pub fn split_off(text: &str) -> (&str, Self) {
        match text.rsplit_once('/') {
            Some((rest, word)) if word.eq_ignore_ascii_case("udp") => (rest, Self::Udp),
            Some((rest, word)) if word.eq_ignore_ascii_case("tcp") => (rest, Self::Tcp),
            _ => (text, Self::Tcp),
        }
    }

    pub fn is_tcp(&self) -> bool {
        *self == Self::Tcp
    }

    /// What follows a port where TCP goes without saying.
    pub fn suffix(self) -> &'static str {
        if self.is_tcp() { "" } else { "/udp" }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_tcp() { "tcp" } else { "udp" })
    }
}
