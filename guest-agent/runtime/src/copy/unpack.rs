//! Writes the tree of a tar stream, none of which is trusted.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat};
use nix::sys::stat::{Mode, UtimensatFlags, fchmod, fstatat, futimens, mkdirat, utimensat};
use nix::sys::time::TimeSpec;
use nix::unistd::{Gid, Uid, UnlinkatFlags, fchown, fchownat, linkat, mkfifoat, symlinkat, unlinkat};
use tar::EntryType;

use super::error::{CopyError, at};

/// The most that one entry's headers may take.
const MAX_HEADERS: u64 = 1 << 20;
/// The most folders in one copy, each of which is remembered until the end.
const MAX_FOLDERS: usize = 1 << 20;

/// Fails a read past its allowance, so that endless headers cannot fill memory.
struct Metered<'a, R> {
    source: R,
    allowance: &'a std::cell::Cell<u64>,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("an entry's headers exceed 1 MiB"))?);
        Ok(count)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Owner {
    pub uid: Uid,
    pub gid: Gid,
}

/// Writes the tree in `source` at `destination`, by the rules of `docker cp`.
/// Only the permission bits in `mode_mask` are kept, and a tree whose name is not `root` is refused.
pub fn unpack(source: impl Read, root: Option<&OsStr>, destination: &Path, mode_mask: u32) -> Result<(), CopyError> {
    unpack_as(source, root, destination, mode_mask, None)
}

/// As [`unpack`]. With `owner`, that gets all that is made.
pub fn unpack_as(
    source: impl Read,
    root: Option<&OsStr>,
    destination: &Path,
    mode_mask: u32,
    owner: Option<Owner>,
) -> Result<(), CopyError> {
    let allowance = std::cell::Cell::new(MAX_HEADERS);
    let mut archive = tar::Archive::new(Metered { source, allowance: &allowance });
    let mut tree = None;
    for entry in archive.entries()? {
        let mut entry = entry?;
        allowance.set(entry.size().saturating_add(MAX_HEADERS));
        let name = entry.path()?.into_owned();
        let tree = match &mut tree {
            Some(tree) => tree,
            None if root.is_some_and(|root| name != Path::new(root)) => return Err(CopyError::Escape(name)),
            None if is_stream(destination) => return write_into(destination, &mut entry).map_err(at(destination)),
            None => {
                let placed = Tree::place(&name, entry.header().entry_type().is_dir(), destination, mode_mask)?;
                tree.insert(Tree { owner, ..placed })
            }
        };
        tree.add(&name, &mut entry)?;
        io::copy(&mut entry, &mut io::sink())?;
        allowance.set(MAX_HEADERS);
    }
    // The reader takes a bare end of file for the end of the archive; a whole one has a second zero block.
    archive.into_inner().read_exact(&mut [0; 512])?;
    tree.ok_or_else(|| io::Error::other("it is empty"))?.finish()
}

/// Whether the destination is something to write to, and not a name to give a file.
///
/// A link may have come from a guest. So outside /dev and /proc, one leads to no file or disk.
fn is_stream(destination: &Path) -> bool {
    let Ok(kind) = destination.metadata().map(|found| found.file_type()) else { return false };
    if !destination.is_symlink() {
        return !kind.is_dir() && !kind.is_file();
    }
    let is_systems = ["/dev/", "/proc/"].iter().any(|folder| destination.starts_with(folder));
    kind.is_fifo() || kind.is_char_device() || (is_systems && !destination.starts_with("/dev/shm") && !kind.is_dir())
}

fn write_into(destination: &Path, entry: &mut tar::Entry<impl Read>) -> io::Result<()> {
    if entry.header().entry_type() != EntryType::Regular {
        return Err(io::Error::other("only a plain file can be written to a FIFO or a device"));
    }
    copy_contents(entry, &mut File::options().write(true).truncate(true).open(destination)?)
}

fn copy_contents(entry: &mut tar::Entry<impl Read>, file: &mut File) -> io::Result<()> {
    let mut sink = io::BufWriter::with_capacity(entry.size().clamp(1, 128 << 10) as usize, file);
    if io::copy(entry, &mut sink)? != entry.size() {
        return Err(io::Error::other("the copy was cut short"));
    }
    Ok(sink.into_inner().map(drop)?)
}

fn is_device(folder: &OwnedFd, name: &OsStr) -> bool {
    let found = fstatat(folder, name, AtFlags::AT_SYMLINK_NOFOLLOW);
    found.is_ok_and(|found| matches!(found.st_mode & libc::S_IFMT, libc::S_IFCHR | libc::S_IFBLK))
}

struct Tree {
    /// The folder that holds the tree's root.
    parent: OwnedFd,
    parent_path: PathBuf,
    /// The root's name in the stream, and in `parent`.
    old_root: PathBuf,
    new_root: OsString,
    mode_mask: u32,
    owner: Option<Owner>,
    /// Folders get their modes and times last, when nothing more is written in them.
    folders: Vec<(Vec<OsString>, Mode, TimeSpec)>,
}

impl Tree {
    fn place(root: &Path, is_folder: bool, destination: &Path, mode_mask: u32) -> Result<Self, CopyError> {
        let name = match root.components().collect::<Vec<_>>()[..] {
            [Component::Normal(name)] => name,
            [Component::CurDir] if is_folder => OsStr::new("."),
            _ => return Err(CopyError::Escape(root.to_owned())),
        };
        let (parent, new_root) = match fs::metadata(destination) {
            Ok(found) if found.is_dir() => (destination, name),
            Ok(_) if is_folder => return Err(CopyError::FolderOverFile(destination.to_owned())),
            Err(_) if !is_folder && destination.as_os_str().as_bytes().ends_with(b"/") => {
                return Err(CopyError::NoSuchFolder(destination.to_owned()));
            }
            _ => {
                let parent = destination.parent().filter(|parent| *parent != Path::new(""));
                let name = destination.file_name().ok_or_else(|| CopyError::NoSuchFolder(destination.to_owned()))?;
                (parent.unwrap_or(Path::new(".")), name)
            }
        };
        Ok(Self {
            parent: File::open(parent).map_err(at(parent))?.into(),
            parent_path: parent.to_owned(),
            old_root: root.to_owned(),
            new_root: new_root.to_owned(),
            mode_mask,
            owner: None,
            folders: Vec::new(),
        })
    }

    /// The way from `parent` to an entry of the stream.
    fn steps(&self, name: &Path) -> Result<Vec<OsString>, CopyError> {
        let escape = || CopyError::Escape(name.to_owned());
        let below = if self.old_root == Path::new(".") {
            name
        } else {
            name.strip_prefix(&self.old_root).map_err(|_| escape())?
        };
        let mut steps = vec![self.new_root.clone()];
        for component in below.components() {
            match component {
                Component::Normal(step) => steps.push(step.to_owned()),
                Component::CurDir => {}
                _ => return Err(escape()),
            }
        }
        Ok(steps)
    }

    fn open(&self, steps: &[OsString]) -> io::Result<OwnedFd> {
        let flags = OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        steps
            .iter()
            .try_fold(self.parent.try_clone()?, |folder, step| Ok(openat(folder, &**step, flags, Mode::empty())?))
    }

    fn add(&mut self, name: &Path, entry: &mut tar::Entry<impl Read>) -> Result<(), CopyError> {
        let steps = self.steps(name)?;
        let shown = self.parent_path.join(steps.iter().collect::<PathBuf>());
        let (last, way) = steps.split_last().ok_or_else(|| CopyError::Escape(name.to_owned()))?;
        let (folder, last) = (self.open(way).map_err(at(&shown))?, last.as_os_str());
        if is_device(&folder, last) {
            return Err(at(&shown)(io::Error::other(
                "a device is not replaced; to write to it, name it as the destination",
            )));
        }
        let mode = Mode::from_bits_truncate(entry.header().mode()? & self.mode_mask);
        let time = TimeSpec::new(entry.header().mtime()?.min(i64::MAX as u64) as i64, 0);
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        let replace = |make: &dyn Fn() -> nix::Result<()>| match make() {
            Err(Errno::EEXIST) => unlinkat(&folder, last, UnlinkatFlags::NoRemoveDir).and_then(|()| make()),
            result => result,
        };
        let stamp = |()| {
            if let Some(Owner { uid, gid }) = self.owner {
                fchownat(&folder, last, Some(uid), Some(gid), AtFlags::AT_SYMLINK_NOFOLLOW)?;
            }
            utimensat(&folder, last, &time, &time, UtimensatFlags::NoFollowSymlink)
        };
        match entry.header().entry_type() {
            EntryType::Directory => {
                match mkdirat(&folder, last, Mode::S_IRWXU) {
                    // The folder that the user named keeps its own mode.
                    Err(Errno::EEXIST) if last == "." => return Ok(()),
                    Err(Errno::EEXIST) if self.open(&steps).is_err() => return Err(CopyError::FolderOverFile(shown)),
                    Ok(()) | Err(Errno::EEXIST) => {}
                    Err(errno) => return Err(at(&shown)(errno)),
                }
                if self.folders.len() == MAX_FOLDERS {
                    return Err(io::Error::other(format!("it has more than {MAX_FOLDERS} folders")).into());
                }
                self.folders.push((steps, mode, time));
                Ok(())
            }
            EntryType::Regular => write_file(&folder, last, entry, mode, time, self.owner).map_err(at(&shown)),
            EntryType::Symlink => replace(&|| symlinkat(&target, &folder, last)).and_then(stamp).map_err(at(&shown)),
            EntryType::Fifo => replace(&|| mkfifoat(&folder, last, mode)).and_then(stamp).map_err(at(&shown)),
            EntryType::Link => {
                let mut way = self.steps(&target)?;
                let original = way.pop().unwrap_or_default();
                let origin = self.open(&way).map_err(at(&shown))?;
                replace(&|| linkat(&origin, &*original, &folder, last, AtFlags::empty())).map_err(at(&shown))
            }
            _ => Err(io::Error::other(format!("{name:?} is of a kind that is not copied")).into()),
        }
    }

    fn finish(self) -> Result<(), CopyError> {
        for (steps, mode, time) in self.folders.iter().rev() {
            let finish = || {
                let folder = self.open(steps)?;
                if let Some(Owner { uid, gid }) = self.owner {
                    fchown(&folder, Some(uid), Some(gid))?;
                }
                fchmod(&folder, *mode)?;
                io::Result::Ok(futimens(&folder, time, time)?)
            };
            finish().map_err(at(&self.parent_path.join(steps.iter().collect::<PathBuf>())))?;
        }
        Ok(())
    }
}

/// The file takes its name only once it is whole.
fn write_file(
    folder: &OwnedFd,
    name: &OsStr,
    entry: &mut tar::Entry<impl Read>,
    mode: Mode,
    time: TimeSpec,
    owner: Option<Owner>,
) -> io::Result<()> {
    let folder = PathBuf::from(format!("/proc/self/fd/{}", folder.as_raw_fd()));
    // This way no error names the temporary file.
    let create = |path: &Path| File::options().write(true).create_new(true).mode(0o600).open(path);
    let mut file = tempfile::Builder::new().prefix(".berth-cp-").make_in(&folder, create)?;
    copy_contents(entry, file.as_file_mut())?;
    if let Some(Owner { uid, gid }) = owner {
        fchown(file.as_file(), Some(uid), Some(gid))?;
    }
    file.as_file().set_permissions(fs::Permissions::from_mode(mode.bits()))?;
    futimens(file.as_file(), &time, &time)?;
    file.persist(folder.join(name))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use tar::Header;

    use super::*;
    use crate::copy::pack;

    /// An archive of `(kind, name, link target)`, with no checks on the names.
    fn hostile(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for (kind, name, target) in entries {
            let mut header = Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(target).unwrap();
            header.set_entry_type(*kind);
            header.set_mode(0o4755);
            header.set_mtime(0);
            header.set_size(0);
            header.set_cksum();
            archive.append(&header, io::empty()).unwrap();
        }
        archive.into_inner().unwrap()
    }

    #[test]
    fn nothing_is_written_outside_the_destination() {
        let (folder, file) = (EntryType::Directory, EntryType::Regular);
        let attempts: [&[_]; 6] = [
            &[(file, "../escaped", "")],
            &[(folder, "t", ""), (file, "t/../../escaped", "")],
            &[(folder, "t", ""), (file, "sibling", "")],
            &[(folder, "t", ""), (EntryType::Symlink, "t/up", "../.."), (file, "t/up/escaped", "")],
            &[(EntryType::Symlink, "t", ".."), (file, "t/escaped", "")],
            &[(folder, "t", ""), (EntryType::Link, "t/stolen", "../secret")],
        ];
        for entries in attempts {
            let outside = tempfile::tempdir().unwrap();
            let destination = outside.path().join("in");
            fs::create_dir(&destination).unwrap();
            fs::write(outside.path().join("secret"), "").unwrap();
            assert!(unpack(&hostile(entries)[..], None, &destination, 0o777).is_err(), "{entries:?}");
            assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 2, "{entries:?}");
        }
    }

    #[test]
    fn the_mask_drops_setuid() {
        let folder = tempfile::tempdir().unwrap();
        unpack(&hostile(&[(EntryType::Regular, "f", "")])[..], None, folder.path(), 0o777).unwrap();
        assert_eq!(fs::metadata(folder.path().join("f")).unwrap().mode() & 0o7777, 0o755);
    }

    #[test]
    fn a_stream_cut_anywhere_fails_and_leaves_no_half_file() {
        let source = tempfile::NamedTempFile::new().unwrap();
        fs::write(&source, [7; 2000]).unwrap();
        let mut stream = Vec::new();
        pack(source.path(), &mut stream).unwrap();
        for cut in (0..stream.len()).step_by(128) {
            let folder = tempfile::tempdir().unwrap();
            assert!(unpack(&stream[..cut], None, &folder.path().join("f"), 0o777).is_err(), "cut at {cut}");
            for entry in fs::read_dir(folder.path()).unwrap() {
                assert_eq!(fs::read(entry.unwrap().path()).unwrap(), [7; 2000]);
            }
        }
    }
}
