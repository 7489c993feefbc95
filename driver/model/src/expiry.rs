//! When a sandbox ends by itself, and how.

use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// Ten years.
const LONGEST: Duration = Duration::from_secs(3650 * 24 * 3600);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OnExpire {
    #[default]
    Stop,
    /// An exec, a copy or an SSH connection then wakes it.
    Suspend,
    Remove,
}

impl FromStr for OnExpire {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "stop" => Ok(Self::Stop),
            "suspend" => Ok(Self::Suspend),
            "remove" => Ok(Self::Remove),
            _ => Err(Error::invalid("choose stop, suspend or remove")),
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Expiry {
    /// Counts from each start, and from each change to it.
    pub ttl: Option<Duration>,
    /// With no client attached and no byte moved.
    pub idle: Option<Duration>,
    pub action: OnExpire,
}

impl Expiry {
    pub(crate) fn check(&self) -> Result {
        if self.ttl.into_iter().chain(self.idle).any(|time| time.is_zero() || time > LONGEST) {
            return Err(Error::invalid("--ttl and --idle are more than nothing and at most ten years; or give none"));
        }
        Ok(())
    }
}
