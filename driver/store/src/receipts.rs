//! How far each request with an idempotency key has got, and what its answer was.
//!
//! A receipt is a file of lines, of which the last counts. Whoever serves the request has its lock.

use std::fs::File;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::time::Duration;

use berth_model::{Result, at};
use serde::{Deserialize, Serialize};

use crate::files::{self, Wait};
use crate::format;

const KEPT_FOR: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Progress {
    /// A digest of the request.
    pub request: String,
    /// The status and the body. Without them the work has only begun.
    pub answer: Option<(u16, String)>,
}

#[derive(Debug, Clone)]
pub struct Receipts(PathBuf);

#[derive(Debug)]
pub struct Receipt {
    file: File,
    path: PathBuf,
}

impl Receipts {
    pub(crate) fn new(folder: PathBuf) -> Self {
        Self(folder)
    }

    /// Waits for anyone who has it open. `name` is safe in a path.
    pub fn open(&self, name: &str) -> Result<(Receipt, Option<Progress>)> {
        files::make_folder(&self.0)?;
        let path = self.0.join(name);
        let locked = files::private().append(true).open(&path).and_then(|file| files::lock_open(file, Wait::Yes));
        let mut file = locked.map_err(at(&path))?;
        let mut lines = Vec::new();
        file.read_to_end(&mut lines).map_err(at(&path))?;
        let progress = format::decode_lines(&lines, &path)?.pop();
        Ok((Receipt { file, path }, progress))
    }

    /// Removes the old ones.
    pub fn sweep(&self) -> Result {
        for entry in files::entries(&self.0)? {
            let changed = files::if_present(&entry.path, entry.path.metadata().and_then(|file| file.modified()))?;
            if changed.is_some_and(|time| time.elapsed().is_ok_and(|age| age > KEPT_FOR)) {
                files::remove(&entry.path)?;
            }
        }
        Ok(())
    }
}

impl Receipt {
    pub fn note(&self, progress: &Progress) -> Result {
        // The first byte ends any line that a full disk has torn.
        let line = [vec![b'\n'], format::encode(progress, Vec::new())?].concat();
        (&self.file).write_all(&line).map_err(at(&self.path))
    }

    pub fn clear(&self) -> Result {
        self.file.set_len(0).map_err(at(&self.path))
    }
}
