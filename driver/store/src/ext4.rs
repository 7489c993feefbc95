//! Makes the file system of a sandbox's disk or of a volume.

use std::path::{Path, PathBuf};
use std::process::Command;

use berth_model::{Code, Error, Result, at, text};

use crate::files;

/// Linux grows one without `resize_inode` too, but none with `sparse_super2`.
const LAYOUT: &str = "-q -F -t ext4 -b 4096 -I 256 -i 8192 -m 0 -O ^resize_inode";
/// A new sparse file reads as zeros, so nothing needs clearing.
const EXTENDED_OPTIONS: &str = "lazy_itable_init=1,lazy_journal_init=1,nodiscard,root_owner=0:0";

/// The folder in which a package has `mke2fs`, with its libraries, their loader and its settings.
pub fn packaged_mke2fs() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.ancestors().nth(2)?.join("lib/berth/e2fsprogs")).filter(|folder| folder.exists())
}

fn mke2fs() -> Command {
    let Some(folder) = packaged_mke2fs() else {
        let mut command = Command::new("mke2fs");
        command.env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or("/usr/bin".into())));
        return command;
    };
    // A list of folders is split at colons, which the package's path may have.
    let mut command = Command::new(folder.join("ld.so"));
    command.args(["--library-path", "$ORIGIN"]).arg(folder.join("mke2fs"));
    command.env_clear().env("MKE2FS_CONFIG", folder.join("mke2fs.conf"));
    command
}

pub fn make_file_system(path: &Path, bytes: u64) -> Result {
    files::private().open(path).and_then(|file| file.set_len(bytes)).map_err(at(path))?;
    let output =
        mke2fs().args(LAYOUT.split(' ')).args(["-E", EXTENDED_OPTIONS]).arg(path).output().map_err(|error| {
            Error::new(Code::MissingProgram, format!("cannot run mke2fs: {error}; install e2fsprogs"))
        })?;
    if output.status.success() {
        return Ok(());
    }
    let complaint = text::plain(String::from_utf8_lossy(&output.stderr).trim());
    Err(Error::new(Code::BootFailed, format!("mke2fs failed: {complaint}; check that BERTH_HOME has room")))
}
