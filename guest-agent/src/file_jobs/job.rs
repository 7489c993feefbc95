//! Does one job.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use berth_protocol::{FileAction, FileJob};
use berth_runtime::copy::{self, Owner};
use nix::unistd::{getegid, geteuid};

use super::entries::Reports;
use super::failure::{describe, not_a_file};
use super::{watch, write};
use crate::extract::extract;
use crate::files::{make_folder, make_parent};

pub fn run(job: FileJob, input: impl Read, output: impl Write) -> Result<()> {
    let mut reports = Reports::new(output);
    let done = act(Path::new(&job.path), job.action, input, &mut reports).and_then(|()| Ok(reports.sink.flush()?));
    done.map_err(|error| anyhow!(describe(&job.path, &error)))
}

fn act(path: &Path, action: FileAction, input: impl Read, reports: &mut Reports<impl Write>) -> Result<()> {
    match action {
        FileAction::Read { offset, length } => read(path, offset, length, reports)?,
        FileAction::Write { mode } => reports.entry(path, &write::replace(path, mode, input)?)?,
        FileAction::Stat => reports.stat(path)?,
        FileAction::List { depth } => reports.list(path, depth)?,
        FileAction::MakeFolder { mode } => {
            let is_new = !path.is_dir();
            make_folder(path)?;
            if let Some(mode) = mode.filter(|_| is_new) {
                fs::set_permissions(path, PermissionsExt::from_mode(mode))?;
            }
            reports.stat(path)?;
        }
        FileAction::Move { to } => {
            path.symlink_metadata()?;
            make_parent(&to).and_then(|()| fs::rename(path, &to)).with_context(|| format!("moving it to {to}"))?;
            reports.stat(Path::new(&to))?;
        }
        FileAction::Remove { recursive } => match path.symlink_metadata()?.is_dir() {
            true if recursive => fs::remove_dir_all(path)?,
            true => fs::remove_dir(path)?,
            false => fs::remove_file(path)?,
        },
        FileAction::Watch { recursive } => watch::run(path, recursive, reports)?,
        FileAction::Pack => {
            reports.stat(path)?;
            copy::pack(path, &mut reports.sink)?;
        }
        FileAction::Extract => {
            make_folder(path)?;
            extract(input, path, Some(Owner { uid: geteuid(), gid: getegid() }))?;
        }
    }
    Ok(())
}

fn read(path: &Path, offset: u64, length: Option<u64>, reports: &mut Reports<impl Write>) -> Result<()> {
    // Opening a FIFO must not wait for its writer.
    let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(not_a_file(path));
    }
    if offset > 0 {
        file.seek(SeekFrom::Start(offset))?;
    }
    reports.entry(path, &metadata)?;
    io::copy(&mut file.take(length.unwrap_or(u64::MAX)), &mut reports.sink)?;
    Ok(())
}
