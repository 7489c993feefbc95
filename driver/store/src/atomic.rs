//! The one way in which berth writes a whole file: a reader sees the old contents or the new, never a part.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use tempfile::NamedTempFile;

use crate::unfinished::Unfinished;

/// ```no_run
/// berth_store::AtomicWrite::to("spec.json".as_ref()).write(b"{}")?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct AtomicWrite<'a> {
    path: &'a Path,
    scratch: Option<&'a Path>,
    synced: bool,
    replaces: bool,
}

impl<'a> AtomicWrite<'a> {
    /// By default the file is private, replaces any that is there, and survives a power cut.
    pub fn to(path: &'a Path) -> Self {
        Self { path, scratch: None, synced: true, replaces: true }
    }

    /// For a file that may be lost with the host's memory. After a power cut it may be empty.
    pub fn synced(self, synced: bool) -> Self {
        Self { synced, ..self }
    }

    /// If another process was quicker, its file stands.
    pub fn keep_existing(self) -> Self {
        Self { replaces: false, ..self }
    }

    /// Keeps the unfinished file in this folder, for a destination whose folder must hold nothing else.
    pub fn scratch(self, folder: &'a Path) -> Self {
        Self { scratch: Some(folder), ..self }
    }

    pub fn write(self, bytes: &[u8]) -> io::Result<()> {
        // This way no error names the temporary file.
        let create = |path: &Path| File::options().write(true).create_new(true).mode(0o600).open(path);
        let file = tempfile::Builder::new().prefix(".new").make_in(self.scratch.unwrap_or(self.folder()), create)?;
        file.as_file().write_all(bytes)?;
        self.publish(file)
    }

    /// For a file that is too large to write at once.
    pub fn begin(self) -> io::Result<Unfinished> {
        Unfinished::new(self.scratch.unwrap_or(self.folder()))
    }

    pub fn finish(self, file: Unfinished) -> io::Result<()> {
        if self.synced {
            file.file.sync_data()?;
        }
        self.publish(file.named(self.scratch.unwrap_or(self.folder()))?)
    }

    /// Gives a finished temporary file its name.
    pub fn publish(self, file: NamedTempFile) -> io::Result<()> {
        if self.synced {
            file.as_file().sync_data()?;
        }
        let renamed = if self.replaces { file.persist(self.path) } else { file.persist_noclobber(self.path) };
        if let Err(failure) = renamed
            && (self.replaces || failure.error.kind() != io::ErrorKind::AlreadyExists)
        {
            return Err(failure.error);
        }
        // The new name is an entry of the folder, and lasts only once that is synced too.
        if self.synced {
            File::open(self.folder())?.sync_all()?;
        }
        Ok(())
    }

    fn folder(&self) -> &'a Path {
        self.path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn it_replaces_or_keeps_and_leaves_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        AtomicWrite::to(&path).write(b"first").unwrap();
        AtomicWrite::to(&path).write(b"second").unwrap();
        AtomicWrite::to(&path).keep_existing().write(b"third").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"second");
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn a_failed_write_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("taken");
        fs::create_dir(&path).unwrap();
        assert!(AtomicWrite::to(&path).write(b"text").is_err());
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }
}
