//! A file, as E2B describes one.

use std::collections::BTreeMap;

use berth_client::{FileEntry, FileKind};
use jiff::Timestamp;
use serde_json::{Value, json};

/// How the name of an attribute begins that holds metadata.
pub const METADATA: &str = "e2b.";

pub fn name(entry: &FileEntry) -> &str {
    entry.path.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or("/")
}

pub fn metadata(entry: &FileEntry) -> BTreeMap<&str, &str> {
    entry.attributes.iter().filter_map(|(name, value)| Some((name.strip_prefix(METADATA)?, value.as_str()))).collect()
}

/// A link has that of what it leads to.
pub fn kind(entry: &FileEntry) -> FileKind {
    entry.resolved.as_ref().map_or(entry.kind, |(_, kind)| *kind)
}

/// Such as `-rw-r--r--`.
fn permissions(entry: &FileEntry) -> String {
    let first = match entry.kind {
        FileKind::Folder => 'd',
        FileKind::Link => 'L',
        FileKind::File | FileKind::Other => '-',
    };
    let letter = |(position, letter): (usize, char)| if entry.mode & (0o400 >> position) == 0 { '-' } else { letter };
    [first].into_iter().chain("rwxrwxrwx".char_indices().map(letter)).collect()
}

pub fn object(entry: &FileEntry) -> Value {
    let modified = Timestamp::from_nanosecond(entry.modified_nanos.into()).unwrap_or_default();
    let mut object = json!({
        "name": name(entry),
        "type": if kind(entry) == FileKind::Folder { "FILE_TYPE_DIRECTORY" } else { "FILE_TYPE_FILE" },
        "path": entry.path,
        "size": entry.size.to_string(),
        "mode": entry.mode & 0o777,
        "permissions": permissions(entry),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": modified.to_string(),
        "metadata": metadata(entry),
    });
    if let Some(target) = entry.resolved.as_ref().map(|(path, _)| path).or(entry.link_target.as_ref()) {
        object["symlinkTarget"] = json!(target);
    }
    object
}
