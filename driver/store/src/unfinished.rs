//! A large file that is being written. It has no name, so however its writer ends, nothing is left.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::linkat;
use tempfile::{NamedTempFile, TempPath};

pub struct Unfinished {
    pub file: File,
    /// Where the file system needs a name. The image store removes such a file once nobody has its lock.
    name: Option<TempPath>,
}

impl Unfinished {
    /// In the image store, its lock must be held for this and for [`Unfinished::named`].
    pub fn new(folder: &Path) -> io::Result<Self> {
        match File::options().read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE).open(folder) {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                let (file, name) = NamedTempFile::new_in(folder)?.into_parts();
                file.lock()?;
                Ok(Self { file, name: Some(name) })
            }
            file => Ok(Self { file: file?, name: None }),
        }
    }

    /// Gives it a temporary name in `folder`.
    pub fn named(self, folder: &Path) -> io::Result<NamedTempFile> {
        if let Some(name) = self.name {
            return Ok(NamedTempFile::from_parts(self.file, name));
        }
        let source = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let link = |path: &Path| Ok(linkat(AT_FDCWD, source.as_str(), AT_FDCWD, path, AtFlags::AT_SYMLINK_FOLLOW)?);
        let name = tempfile::Builder::new().make_in(folder, link)?.into_temp_path();
        Ok(NamedTempFile::from_parts(self.file, name))
    }
}
