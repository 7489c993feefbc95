//! What the helper of a [`FileJob`](crate::FileJob) answers.

use bytes::{Buf, BytesMut};
use serde::{Deserialize, Serialize};

use crate::files::UserAttributes;
use crate::frame::{FrameError, to_postcard};

/// Room for three paths, and a file's attributes.
const MAX_REPORT: usize = 64 << 10;
pub const MAX_LISTED: usize = 100_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileKind {
    File,
    Folder,
    Link,
    Other,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileEntry {
    pub path: String,
    pub kind: FileKind,
    pub size: u64,
    pub mode: u32,
    /// Names, or numbers for those that have none.
    pub owner: String,
    pub group: String,
    /// Since 1970.
    pub modified_nanos: i64,
    pub inode: u64,
    pub link_target: Option<String>,
    /// The whole path and the kind of what a link leads to in the end, if that is there.
    pub resolved: Option<(String, FileKind)>,
    pub attributes: UserAttributes,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileEvent {
    Created,
    Written,
    Removed,
    /// To another name, which counts as created.
    Renamed,
    Attributes,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileReport {
    Entry(FileEntry),
    /// With a path from the folder that is watched.
    Event(FileEvent, String),
    /// Some events were lost.
    Overflow,
    /// Each change from before the question has been told of.
    CaughtUp,
}

impl FileReport {
    pub fn encode(&self) -> Vec<u8> {
        let body = to_postcard(self);
        [&(body.len() as u32).to_le_bytes()[..], &body].concat()
    }

    /// Takes the first report off `buffer`, if it is all there.
    pub fn decode(buffer: &mut BytesMut) -> Result<Option<Self>, FrameError> {
        let Some((length, rest)) = buffer.split_first_chunk() else { return Ok(None) };
        let len = u32::from_le_bytes(*length) as usize;
        if len > MAX_REPORT {
            return Err(FrameError::Oversized { len, limit: MAX_REPORT });
        }
        let Some(body) = rest.get(..len) else { return Ok(None) };
        let report = postcard::from_bytes(body).map_err(|_| FrameError::Malformed)?;
        buffer.advance(size_of::<u32>() + len);
        Ok(Some(report))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_decodes_once_it_is_whole_and_a_huge_one_never() {
        let report = FileReport::Event(FileEvent::Written, "a/b".into());
        let wire = report.encode();
        for cut in 0..wire.len() {
            assert_eq!(FileReport::decode(&mut wire[..cut].into()), Ok(None));
        }
        assert_eq!(FileReport::decode(&mut wire[..].into()), Ok(Some(report)));
        assert!(FileReport::decode(&mut [0xff; 4][..].into()).is_err());
    }
}
