//! The files that hold one stream.

use std::path::PathBuf;

use berth_model::{Result, Stream};

use crate::files;
use crate::sandbox::SandboxFolder;

#[derive(Debug)]
pub struct Segment {
    /// The offset of its first byte in the stream.
    pub start: u64,
    pub path: PathBuf,
}

pub fn path(folder: &SandboxFolder, stream: Stream, start: u64) -> PathBuf {
    folder.path().join(format!("main.{stream}.{start}"))
}

/// In order.
pub fn list(folder: &SandboxFolder, stream: Stream) -> Result<Vec<Segment>> {
    let prefix = format!("main.{stream}.");
    let mut segments = Vec::new();
    for entry in files::entries(folder.path())? {
        if let Some(Ok(start)) = entry.name.strip_prefix(&prefix).map(str::parse) {
            segments.push(Segment { start, path: entry.path });
        }
    }
    segments.sort_by_key(|segment| segment.start);
    Ok(segments)
}

/// Removes the output of an earlier generation's main process.
pub fn forget_main(folder: &SandboxFolder) -> Result {
    for stream in Stream::BOTH {
        for segment in list(folder, stream)? {
            files::remove(&segment.path)?;
        }
    }
    Ok(())
}
