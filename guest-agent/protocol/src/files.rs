//! Jobs on the guest's files, each of which a helper of the agent's does.
//!
//! The helper writes [`FileReport`](crate::FileReport)s, each after its length, and then any contents as they are. If it fails, it writes
//! a [`Code`](crate::Code), a space and a message to its standard error.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Extended attributes, by their names without `user.`.
pub type UserAttributes = BTreeMap<String, String>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileJob {
    /// It may be relative to the sandbox's working folder.
    pub path: String,
    /// Whose rights apply, if not those of the sandbox's own user.
    pub user: Option<String>,
    /// Who is given the files and folders that the job makes, if that user is not to keep them.
    pub owner: Option<String>,
    pub action: FileAction,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileAction {
    /// Its entry, and then its bytes.
    Read {
        offset: u64,
        length: Option<u64>,
    },
    /// The input is pieces, each after its 32-bit little-endian length. An empty one shows that none is missing.
    Write {
        mode: Option<u32>,
        attributes: UserAttributes,
    },
    Stat,
    List {
        depth: u32,
    },
    MakeFolder {
        mode: Option<u32>,
    },
    Move {
        to: String,
    },
    Remove {
        recursive: bool,
    },
    /// Each byte of input asks for a [`CaughtUp`](crate::FileReport::CaughtUp).
    Watch {
        recursive: bool,
    },
    /// Its entry, and then a tar archive.
    Pack,
    Extract,
}
