//! One `--ulimit`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// In the order of their numbers in Linux.
#[rustfmt::skip]
const RESOURCES: [&str; 16] = [
    "cpu", "fsize", "data", "stack", "core", "rss", "nproc", "nofile", "memlock", "as", "locks", "sigpending",
    "msgqueue", "nice", "rtprio", "rttime",
];
const UNLIMITED: u64 = u64::MAX;
/// The guest's `fs.nr_open`.
const MAX_OPEN_FILES: u64 = 1 << 20;

/// Written `NAME=SOFT[:HARD]`, where -1 is no limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Limit {
    resource: usize,
    soft: u64,
    hard: u64,
}

impl FromStr for Limit {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let usage = || Error::invalid("write a limit as NAME=SOFT[:HARD], such as nofile=1024:4096");
        let (name, values) = text.split_once('=').ok_or_else(usage)?;
        let Some(resource) = RESOURCES.iter().position(|known| known.eq_ignore_ascii_case(name)) else {
            return Err(Error::invalid(format!("{name:?} is no resource; choose one of {}", RESOURCES.join(", "))));
        };
        let value = |text: &str| match text {
            "-1" | "unlimited" => Ok(UNLIMITED),
            number => number.parse().map_err(|_| usage()),
        };
        let (soft, hard) = values.split_once(':').unwrap_or((values, values));
        let limit = Self { resource, soft: value(soft)?, hard: value(hard)? };
        if limit.soft > limit.hard {
            return Err(Error::invalid("the soft limit is above the hard one; write the soft one first"));
        }
        if RESOURCES[resource] == "nofile" && limit.hard > MAX_OPEN_FILES {
            return Err(Error::invalid(format!("a process can have at most {MAX_OPEN_FILES} open files")));
        }
        Ok(limit)
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}:{}", RESOURCES[self.resource], self.soft, self.hard)
    }
}

impl TryFrom<String> for Limit {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Limit> for String {
    fn from(limit: Limit) -> Self {
        limit.to_string()
    }
}

impl From<Limit> for berth_protocol::Extra {
    fn from(Limit { resource, soft, hard }: Limit) -> Self {
        Self::Limit { resource: resource as u32, soft, hard }
    }
}
