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
use super::write::Marks;
use super::{folders, watch, write};
use crate::accounts;
use crate::extract::extract;

pub fn run(job: FileJob, input: impl Read, output: impl Write) -> Result<()> {
    let mut reports = Reports::new(output);
    let done = act(&job, input, &mut reports).and_then(|()| Ok(reports.sink.flush()?));
    done.map_err(|error| anyhow!(describe(&job.path, &error)))
}

fn act(job: &FileJob, input: impl Read, reports: &mut Reports<impl Write>) -> Result<()> {
    let path = Path::new(&job.path);
    let owner = job.owner.as_deref().map(accounts::find_or_refuse).transpose()?;
    let owner = owner.map(|user| Owner { uid: user.uid.into(), gid: user.gid.into() });
    match job.action.clone() {
        FileAction::Read { offset, length } => read(path, offset, length, reports)?,
        FileAction::Write { mode, attributes } => {
            reports.entry(path, &write::replace(path, Marks { mode, owner, attributes }, input)?)?
        }
        FileAction::Stat => reports.stat(path)?,
        FileAction::List { depth } => reports.list(path, depth)?,
        FileAction::MakeFolder { mode } => {
            let is_new = !path.is_dir();
            folders::make(path, owner)?;
            if let Some(mode) = mode.filter(|_| is_new) {
                fs::set_permissions(path, PermissionsExt::from_mode(mode))?;
            }
            reports.stat(path)?;
        }
        FileAction::Move { to } => {
            path.symlink_metadata()?;
            let moved = folders::make_parent(Path::new(&to), owner).and_then(|()| fs::rename(path, &to));
            moved.with_context(|| format!("moving it to {to}"))?;
            reports.stat(Path::new(&to))?;
        }
        FileAction::Remove { recursive } => match path.symlink_metadata()?.is_dir() {
            true if recursive => fs::remove_dir_all(path)?,
            true => fs::remove_dir(path)?,
            false => fs::remove_file(path)?,
        },
        FileAction::Watch { recursive } => watch::run(path, recursive, input, reports)?,
        FileAction::Pack => {
            reports.stat(path)?;
            copy::pack(path, &mut reports.sink)?;
        }
        FileAction::Extract => {
            folders::make(path, owner)?;
            extract(input, path, owner.or(Some(Owner { uid: geteuid(), gid: getegid() })))?;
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
