//! The jobs for which the agent starts itself as a child, so that they run as a user and in a cgroup.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, BufWriter};
use std::path::Path;

use anyhow::{Result, bail};
use berth_runtime::copy;

use crate::sftp;

/// The path by which a child starts one of the helpers.
pub const HELPER: &str = "/proc/self/exe";
const BUFFER: usize = 128 << 10;

pub fn run(arguments: &[OsString]) -> Result<()> {
    match arguments {
        [job] if job == "sftp" => {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(sftp::serve())
        }
        [job, path] if job == "pack" => {
            // `Stdout` would look for line ends in the archive.
            let output = File::from(nix::unistd::dup(io::stdout())?);
            Ok(copy::pack(Path::new(path), BufWriter::with_capacity(BUFFER, output))?)
        }
        [job, path] if job == "unpack" => {
            Ok(copy::unpack(BufReader::with_capacity(BUFFER, io::stdin()), None, Path::new(path), 0o7777)?)
        }
        _ => bail!("berth-agent runs only as PID 1 of a berth guest"),
    }
}
