//! The version that every JSON file and line under `sandboxes` and `snapshots` carries.
//!
//! Format 1 may gain a field that an older berth can do without: that passes it over, and drops it if it rewrites the
//! record. A field that must not be dropped is a [`Feature`]. A record that uses one has format 2 and lists it, and a
//! berth that does not know the format or the feature refuses the record. So a sandbox stays open to the older berth
//! until it uses something new.

use std::io;
use std::path::Path;

use berth_model::{Error, Result, at};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::files;

const PLAIN: u32 = 1;
const WITH_FEATURES: u32 = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Feature {
    LogLevel,
    KeepOutput,
    Expiry,
    NamedVolumes,
    /// The options of Docker's that the agent carries out, and `--dns`.
    GuestOptions,
    LayeredImage,
    NextShape,
    Suspension,
    DiskOnly,
    Denials,
    Proxy,
    Udp,
    Secrets,
    Authorities,
    Init,
    Pod,
    /// One that a newer berth has added.
    #[serde(other)]
    Unknown,
}

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    features: Vec<Feature>,
}

impl Header {
    fn is_readable(&self) -> bool {
        match self.version {
            ..=PLAIN => true,
            WITH_FEATURES => !self.features.is_empty() && !self.features.contains(&Feature::Unknown),
            _ => false,
        }
    }
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    #[serde(flatten)]
    header: Header,
    #[serde(flatten)]
    record: &'a T,
}

/// One line, in the oldest format that can hold a record which uses `features`.
pub fn encode(record: &impl Serialize, features: Vec<Feature>) -> io::Result<Vec<u8>> {
    let version = if features.is_empty() { PLAIN } else { WITH_FEATURES };
    let mut line = serde_json::to_vec(&Versioned { header: Header { version, features }, record })?;
    line.push(b'\n');
    Ok(line)
}

/// A field that an older format lacks gets the default that its record type gives it.
pub fn decode<T: DeserializeOwned>(bytes: &[u8], path: &Path) -> Result<T> {
    let damaged = |error| at(path)(io::Error::new(io::ErrorKind::InvalidData, format!("it is damaged ({error})")));
    let header: Header = serde_json::from_slice(bytes).map_err(damaged)?;
    if !header.is_readable() {
        return Err(Error::Format { path: path.into(), found: header.version });
    }
    serde_json::from_slice(bytes).map_err(damaged)
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    files::read(path)?.map(|bytes| decode(&bytes, path)).transpose()
}

/// A line that a crash or a full disk has torn is skipped. A last one with no end may still be being written.
pub fn decode_lines<T: DeserializeOwned>(bytes: &[u8], path: &Path) -> Result<Vec<T>> {
    let mut records = Vec::new();
    let mut damaged = 0;
    for line in bytes.split_inclusive(|byte| *byte == b'\n').filter(|line| *line != b"\n") {
        match decode(line, path) {
            Ok(record) => records.push(record),
            Err(newer @ Error::Format { .. }) => return Err(newer),
            Err(_) if line.ends_with(b"\n") => damaged += 1,
            Err(_) => {}
        }
    }
    if damaged > 0 {
        warn!("{}: skipped {damaged} damaged lines", path.display());
    }
    Ok(records)
}

#[cfg(test)]
mod tests {
    use berth_model::Code;
    use serde_json::Value;

    use super::*;

    fn verdict(json: &str) -> Option<Code> {
        decode::<Value>(json.as_bytes(), "f".as_ref()).err().map(|error| error.code())
    }

    #[test]
    fn only_what_is_wholly_understood_is_read() {
        assert_eq!(verdict(r#"{"version":1,"added_later":true}"#), None);
        assert_eq!(verdict(r#"{"version":2,"features":["log_level"]}"#), None);
        assert_eq!(verdict(r#"{"version":2,"features":["log_level","teleport"]}"#), Some(Code::NewerFormat));
        assert_eq!(verdict(r#"{"version":3}"#), Some(Code::NewerFormat));
        assert_eq!(verdict(r#"{"vers"#), Some(Code::Damaged));
    }
}
