//! The names and places of the files that hold output.

use std::path::{Path, PathBuf};

use berth_model::{ProcessId, Result, Stream};

use crate::files;

const FOLDER: &str = "output";

#[derive(Debug)]
pub struct Segment {
    pub id: ProcessId,
    pub stream: Stream,
    /// The offset of its first byte in the stream.
    pub start: u64,
}

impl Segment {
    fn parse(name: &str) -> Option<Self> {
        let (rest, start) = name.rsplit_once('.')?;
        let (id, stream) = rest.rsplit_once('.')?;
        let stream = Stream::BOTH.into_iter().find(|known| known.to_string() == stream)?;
        Some(Self { id: id.parse().ok()?, stream, start: start.parse().ok()? })
    }

    /// `root` is the folder of a sandbox or a snapshot.
    pub fn path(&self, root: &Path) -> PathBuf {
        folder(root, &self.id).join(self.name())
    }

    pub fn times_path(&self, root: &Path) -> PathBuf {
        times_folder(root).join(self.name())
    }

    fn name(&self) -> String {
        format!("{}.{}.{}", self.id, self.stream, self.start)
    }

    pub fn remove(&self, root: &Path) -> Result {
        files::remove(&self.times_path(root))?;
        files::remove(&self.path(root))
    }
}

pub fn times_folder(root: &Path) -> PathBuf {
    root.join("times")
}

/// The main process's files lie where the first release looks for them.
pub fn folder(root: &Path, id: &ProcessId) -> PathBuf {
    if id.is_main() { root.into() } else { root.join(FOLDER) }
}

/// Those in one folder, by their offsets.
pub fn list(folder: &Path) -> Result<Vec<Segment>> {
    let mut segments: Vec<_> = files::entries(folder)?.iter().filter_map(|entry| Segment::parse(&entry.name)).collect();
    segments.sort_by_key(|segment| segment.start);
    Ok(segments)
}

pub fn list_all(root: &Path) -> Result<Vec<Segment>> {
    let mut segments = list(root)?;
    segments.extend(list(&root.join(FOLDER))?);
    Ok(segments)
}
