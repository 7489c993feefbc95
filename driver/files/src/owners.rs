//! Who owns a file, and its mode, as the guest sees them.
//!
//! On the host every file stays the user's own. Where the guest's view differs from what that implies, it is kept in
//! an extended attribute as `uid:gid:mode`. A pod's shares have true owners instead.

use std::ffi::{CStr, CString};
use std::os::fd::OwnedFd;

use foldhash::HashMap;
use rustix::fs::{AtFlags, Gid, Uid, XattrFlags};
use rustix::io::{Errno, Result};

use crate::host::{self, Identity, Status};
use crate::name::Name;
use crate::share::Share;

/// Attributes whose names begin so are hidden from the guest.
pub const RESERVED_PREFIX: &str = "user.berth.";
const OWNER: &CStr = c"user.berth.owner";
/// Set for a moment, to keep as much room free as the longest record takes.
const PLACEHOLDER: (&CStr, [u8; 32]) = (c"user.berth.spare", [b' '; 32]);
const MAX_UNSTORED: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ownership {
    pub uid: u32,
    pub gid: u32,
    pub permissions: u32,
}

impl Ownership {
    fn parse(record: &[u8]) -> Option<Self> {
        let mut fields = str::from_utf8(record).ok()?.split(':');
        let (uid, gid) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        Some(Self { uid, gid, permissions: u32::from_str_radix(fields.next()?, 8).ok()? & 0o7777 })
    }
}

/// The mode that a file has on the host. Its user can always read it, and it never runs as that user.
pub fn host_permissions(kind: u32, guest_permissions: u32) -> u32 {
    match kind {
        libc::S_IFDIR => guest_permissions | 0o500,
        libc::S_IFREG => (guest_permissions | 0o400) & !(libc::S_ISUID | libc::S_ISGID),
        _ => guest_permissions,
    }
}

/// A file on the host, held by a descriptor.
pub struct Held<'a> {
    pub file: &'a OwnedFd,
    pub status: &'a Status,
    /// The folder that it is in, if it is in one.
    pub folder: Option<&'a OwnedFd>,
}

impl Held<'_> {
    /// The file and the attribute that hold the record. Linux lets only files and folders have `user.` attributes, so
    /// a link, a FIFO or a socket uses its folder's.
    fn record_keeper(&self) -> Option<(&OwnedFd, CString)> {
        if keeps_own_record(self.status) {
            return Some((self.file, OWNER.into()));
        }
        Some((self.folder?, key_in_folder(self.status)?))
    }
}

pub fn keeps_own_record(status: &Status) -> bool {
    status.is_file() || status.is_folder()
}

fn key_in_folder(status: &Status) -> Option<CString> {
    CString::new(format!("{RESERVED_PREFIX}owner.{}", status.identity.inode)).ok()
}

pub struct Owners {
    host_uid: u32,
    host_gid: u32,
    /// Records that the host's file system had no place for. They last as long as the sandbox runs.
    unstored: HashMap<Identity, Ownership>,
}

impl Owners {
    pub fn new() -> Self {
        let (host_uid, host_gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        Self { host_uid, host_gid, unstored: HashMap::default() }
    }

    pub fn of(&self, share: &Share, held: &Held) -> Ownership {
        let mut buffer = [0; 64];
        let length = held
            .record_keeper()
            .and_then(|(keeper, key)| absent_if_unreadable(host::read_extended(keeper, &key, &mut buffer)));
        self.combine(share, held.status, &buffer[..length.unwrap_or(0)])
    }

    /// As [`Self::of`], without opening the entry.
    pub fn of_entry(&self, share: &Share, folder: &OwnedFd, name: &Name, status: &Status) -> Result<Ownership> {
        if !keeps_own_record(status) {
            return Ok(self.of(share, &Held { file: folder, status, folder: Some(folder) }));
        }
        let mut buffer = [0; 64];
        let length = absent_if_unreadable(rustix::fs::lgetxattr(host::path_in(folder, name)?, OWNER, &mut buffer));
        Ok(self.combine(share, status, &buffer[..length.unwrap_or(0)]))
    }

    fn combine(&self, share: &Share, status: &Status, record: &[u8]) -> Ownership {
        let Some(mut recorded) = self.unstored.get(&status.identity).copied().or_else(|| Ownership::parse(record))
        else {
            return self.implied(share, status);
        };
        if share.has_true_owners {
            recorded = Ownership { uid: status.uid, gid: status.gid, ..recorded };
        }
        if host_permissions(status.identity.kind, recorded.permissions) == status.permissions {
            return recorded;
        }
        // The mode was changed on the host since.
        Ownership { permissions: status.permissions, ..recorded }
    }

    /// The ownership of a file that has no record.
    pub fn implied(&self, share: &Share, status: &Status) -> Ownership {
        Ownership {
            uid: if status.uid == self.host_uid { share.guest_uid } else { status.uid },
            gid: if status.gid == self.host_gid { share.guest_gid } else { status.gid },
            permissions: status.permissions,
        }
    }

    /// Gives a file the mode on the host and the record that make it read as `wanted`.
    pub fn set(&mut self, share: &Share, held: &Held, wanted: Ownership) -> Result<()> {
        let mut status = *held.status;
        if share.has_true_owners && (status.uid, status.gid) != (wanted.uid, wanted.gid) {
            status = give_away(held.file, wanted)?;
        }
        let permissions = host_permissions(status.identity.kind, wanted.permissions);
        if permissions != status.permissions {
            host::set_permissions(held.file, permissions)?;
            status.permissions = permissions;
        }
        if wanted == self.implied(share, &status) {
            self.unstored.remove(&status.identity);
            return erase_stored(held);
        }
        match store(held, wanted) {
            Ok(()) => {
                self.unstored.remove(&status.identity);
                Ok(())
            }
            Err(Errno::NOTSUP) => self.keep_in_memory(status.identity, wanted),
            // A folder has room for the records of only so many links.
            Err(Errno::NOSPC | Errno::TOOBIG) if !keeps_own_record(&status) => {
                self.keep_in_memory(status.identity, wanted)
            }
            Err(Errno::ACCESS) => Err(Errno::PERM),
            Err(error) => Err(error),
        }
    }

    /// Drops what is kept in memory of a deleted file.
    pub fn forget(&mut self, identity: Identity) {
        self.unstored.remove(&identity);
    }

    fn keep_in_memory(&mut self, identity: Identity, ownership: Ownership) -> Result<()> {
        if self.unstored.is_empty() {
            tracing::warn!("a share's file system cannot store an owner, which will last only until the sandbox stops");
        }
        if self.unstored.len() >= MAX_UNSTORED {
            return Err(Errno::NOSPC);
        }
        self.unstored.insert(identity, ownership);
        Ok(())
    }
}

/// Returns the file's status afterwards.
fn give_away(file: &OwnedFd, Ownership { uid, gid, .. }: Ownership) -> Result<Status> {
    // To the kernel, this number means "as it is".
    if uid == u32::MAX || gid == u32::MAX {
        return Err(Errno::INVAL);
    }
    rustix::fs::chownat(file, c"", Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)), AtFlags::EMPTY_PATH)?;
    Status::of(file)
}

fn store(held: &Held, ownership: Ownership) -> Result<()> {
    let (keeper, key) = held.record_keeper().ok_or(Errno::NOTSUP)?;
    let record = format!("{}:{}:{:o}", ownership.uid, ownership.gid, ownership.permissions);
    let path = host::path_of(keeper);
    let set = |key: &CStr, value: &[u8]| rustix::fs::setxattr(&path, key, value, XattrFlags::empty());
    host::overriding_mode(&[keeper], || {
        if keeps_own_record(held.status) {
            return set(&key, record.as_bytes());
        }
        // The records of a folder's links must leave room for its own.
        set(PLACEHOLDER.0, &PLACEHOLDER.1)?;
        set(&key, record.as_bytes()).and(rustix::fs::removexattr(&path, PLACEHOLDER.0))
    })
}

pub fn erase_stored(held: &Held) -> Result<()> {
    let Some((keeper, key)) = held.record_keeper() else {
        return Ok(());
    };
    if absent_if_unreadable(host::read_extended(keeper, &key, &mut [])).is_none() {
        return Ok(());
    }
    host::overriding_mode(&[keeper], || rustix::fs::removexattr(host::path_of(keeper), &key))
}

fn absent_if_unreadable(length: Result<usize>) -> Option<usize> {
    match length {
        Ok(length) => Some(length),
        // It has none, can have none, is another user's, has just gone, or has something else by that name.
        Err(Errno::NODATA | Errno::NOTSUP | Errno::ACCESS | Errno::NOENT | Errno::RANGE) => None,
        Err(error) => {
            tracing::warn!(%error, "cannot read the owner of a shared file");
            None
        }
    }
}
