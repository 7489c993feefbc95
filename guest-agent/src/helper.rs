//! The jobs for which the agent starts itself as a child, so that they run as a user and in a cgroup.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use berth_runtime::copy::{self, Owner};
use nix::unistd::{Gid, Uid};

use crate::extract::extract;
use crate::layer::{self, Views};
use crate::{accounts, file_jobs, sftp};

/// The path by which a child starts one of the helpers.
pub const HELPER: &str = "/proc/self/exe";
const BUFFER: usize = 128 << 10;
/// Finding changes recurses once for each level of folders, of which a path has room for 2,000.
const STACK: usize = 64 << 20;

pub fn run(arguments: &[OsString]) -> Result<()> {
    match arguments {
        [job] if job == "sftp" => {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(sftp::serve())
        }
        [job, request] if job == "file" => {
            let request = postcard::from_bytes(&hex::decode(request.as_encoded_bytes())?)?;
            file_jobs::run(request, input(), output()?)
        }
        [job, path] if job == "pack" => Ok(copy::pack(Path::new(path), output()?)?),
        [job, path, owner @ ..] if job == "unpack" => {
            Ok(copy::unpack_as(input(), None, Path::new(path), 0o7777, find_owner(owner.first())?)?)
        }
        [job, path, owner @ ..] if job == "extract" => extract(input(), Path::new(path), find_owner(owner.first())?),
        [job, image, disk, left_out @ ..] if job == "layer" || job == "diff" => {
            let views = Views::open(number(image)?, number(disk)?)?;
            let left_out: Vec<PathBuf> = left_out.iter().map(|path| Path::new(path).iter().skip(1).collect()).collect();
            let work = if job == "layer" { layer::export } else { layer::list };
            let thread =
                std::thread::Builder::new().stack_size(STACK).spawn(move || work(&views, &left_out, output()?))?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        }
        _ => bail!("berth-agent runs only as PID 1 of a berth guest"),
    }
}

fn input() -> impl Read {
    BufReader::with_capacity(BUFFER, io::stdin())
}

/// `Stdout` would look for line ends in an archive.
fn output() -> io::Result<BufWriter<File>> {
    Ok(BufWriter::with_capacity(BUFFER, File::from(nix::unistd::dup(io::stdout())?)))
}

fn number(text: &OsStr) -> Result<i32> {
    Ok(text.to_string_lossy().parse()?)
}

fn find_owner(name: Option<&OsString>) -> Result<Option<Owner>> {
    let Some(name) = name else { return Ok(None) };
    match accounts::find(&name.to_string_lossy()) {
        Ok(user) => Ok(Some(Owner { uid: Uid::from_raw(user.uid), gid: Gid::from_raw(user.gid) })),
        Err(_) => bail!("there is no user or group {name:?}; give --chown another, or numbers"),
    }
}
