//! The agent's own changes to the guest's files, among which a workload may have put anything.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::RawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tracing::warn;

/// A way to something that is open, and may have no other. The agent's `/proc/self/fd` may show the main process's.
pub fn path_of(fd: RawFd) -> PathBuf {
    format!("/proc/thread-self/fd/{fd}").into()
}

/// Empty if there is no such file.
pub fn read_text(path: &str) -> String {
    // Room for a usual account file, so that one read takes it.
    let mut bytes = Vec::with_capacity(8 << 10);
    // A FIFO in its place must not stop the agent.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    if let Err(error) = file.and_then(|file| file.take(16 << 20).read_to_end(&mut bytes))
        && error.kind() != ErrorKind::NotFound
    {
        warn!(path, %error, "cannot read a file");
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

pub fn make_folder(path: impl AsRef<Path>) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(path)
}

pub fn make_parent(path: &str) -> io::Result<()> {
    Path::new(path).parent().map_or(Ok(()), make_folder)
}

/// Renames whatever keeps `folder` from being one.
pub fn clear_way(folder: &str) -> io::Result<()> {
    match Path::new(folder).ancestors().find(|path| path.symlink_metadata().is_ok()) {
        Some(obstacle) if !obstacle.is_dir() => move_aside(obstacle),
        _ => Ok(()),
    }
}

pub fn move_aside(path: &Path) -> io::Result<()> {
    let mut names = (1_u64..).map(|number| path.with_added_extension(format!("moved-{number}")));
    let aside = names.find(|name| name.symlink_metadata().is_err()).ok_or(ErrorKind::AlreadyExists)?;
    warn!(?path, ?aside, "renamed what was in the way of a mount");
    fs::rename(path, aside)
}

/// Puts a file at `path`, whatever is there: nothing, another file or a link.
pub fn put(path: &str, mode: u32, text: &str) -> io::Result<()> {
    let unfinished = format!("{path}.berth");
    let create = || File::options().write(true).create_new(true).mode(mode).open(&unfinished);
    let mut file = match create() {
        Err(error) if error.kind() == ErrorKind::NotFound => make_parent(path).and_then(|()| create())?,
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            fs::remove_file(&unfinished).and_then(|()| create())?
        }
        created => created?,
    };
    let mut finish = || {
        file.write_all(text.as_bytes())?;
        file.set_permissions(fs::Permissions::from_mode(mode))?;
        // Renaming over a file would make ext4 write the new one out at once.
        unless_absent(fs::remove_file(path))?;
        fs::rename(&unfinished, path)
    };
    finish().or_else(|error| fs::remove_file(&unfinished).and(Err(error)))
}

/// The outcome of a removal, which has succeeded if there was nothing to remove.
pub fn unless_absent(removal: io::Result<()>) -> io::Result<()> {
    match removal {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
