//! Why sandboxes have removed themselves. Nothing else is left of one to tell.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use berth_model::{Name, Result, at, text};

use crate::files::{self, Wait};
use crate::rotating::RotatingFile;

/// Each of the log's two files, which is about 1,000 lines.
const LIMIT: u64 = 100 << 10;

fn log(home: &Path) -> PathBuf {
    home.join("expired.log")
}

pub fn record(home: &Path, name: &Name, why: &str) -> Result {
    let _one_writer = files::lock(home, Wait::Yes).map_err(at(home))?;
    let line = format!("{name} at {}, because {why}\n", text::timestamp(SystemTime::now()));
    RotatingFile::open(log(home), LIMIT)?.append(line.as_bytes())
}

/// When and why the last one of that name did.
pub fn find(home: &Path, name: &Name) -> Result<Option<String>> {
    let lines = RotatingFile::read(&log(home))?;
    let start = format!("{name} ");
    Ok(String::from_utf8_lossy(&lines).lines().rev().find_map(|line| line.strip_prefix(&start)).map(Into::into))
}
