//! A host folder or file that the guest sees.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    pub host: PathBuf,
    pub guest: String,
    pub read_only: bool,
}

impl Volume {
    /// The guest's path, with no slash to spare.
    pub fn target(&self) -> PathBuf {
        Path::new(&self.guest).components().collect()
    }
}

impl FromStr for Volume {
    type Err = Error;

    /// `HOST:GUEST[:ro]`. The host's path stays as it is written.
    fn from_str(text: &str) -> Result<Self> {
        let (paths, read_only) = match text.strip_suffix(":ro") {
            Some(paths) => (paths, true),
            None => (text.strip_suffix(":rw").unwrap_or(text), false),
        };
        match paths.rsplit_once(':') {
            Some((host, guest))
                if !host.is_empty() && guest.starts_with('/') && !guest.trim_matches('/').is_empty() =>
            {
                Ok(Self { host: host.into(), guest: guest.into(), read_only })
            }
            Some((rest, option)) if rest.contains(":/") => {
                Err(Error::invalid(format!("a share has no option {option:?}; give only :ro or :rw")))
            }
            _ => Err(Error::invalid("write a share as HOST:GUEST[:ro], where GUEST is an absolute path other than /")),
        }
    }
}
