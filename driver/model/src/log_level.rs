//! How much a keeper and its vmm write to their log.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LogLevel {
    Off,
    /// What ended a sandbox.
    Error,
    /// Also each error that was survived.
    Warn,
    /// Also each step of a sandbox's life.
    #[default]
    Info,
    /// Also each call and each channel.
    Debug,
    Trace,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is no log level; choose off, error, warn, info, debug or trace")]
pub struct BadLogLevel(String);

impl FromStr for LogLevel {
    type Err = BadLogLevel;

    fn from_str(text: &str) -> Result<Self, BadLogLevel> {
        match text.to_ascii_lowercase().as_str() {
            "off" => Ok(Self::Off),
            "error" => Ok(Self::Error),
            "warn" => Ok(Self::Warn),
            "info" => Ok(Self::Info),
            "debug" => Ok(Self::Debug),
            "trace" => Ok(Self::Trace),
            _ => Err(BadLogLevel(text.into())),
        }
    }
}
