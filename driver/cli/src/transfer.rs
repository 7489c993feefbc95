//! `cp`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use berth_client::{Client, Name};

use clap::Args;

use crate::images::bar;
use crate::output::{binary_stdout, check_binary_stdin};

#[derive(Debug, Args)]
pub struct CopyArgs {
    /// Who owns what is copied in [default: root, or the archive's owners]
    #[arg(long, value_name = "USER[:GROUP]")]
    chown: Option<String>,
    /// A path, S:PATH, or - for a tar archive on standard input. A folder that ends in /. stands for its contents
    source: OsString,
    /// A path, S:PATH, or - for a tar archive on standard output
    destination: OsString,
}

/// `S:PATH`. A local path with a colon in it begins with `/` or `./`.
fn in_guest(text: &OsStr) -> Option<(Name, PathBuf)> {
    let (name, path) = text.as_bytes().split_at(text.as_bytes().iter().position(|byte| *byte == b':')?);
    Some((str::from_utf8(name).ok()?.parse().ok()?, Path::new("/").join(OsStr::from_bytes(&path[1..]))))
}

pub async fn copy(client: &Client, CopyArgs { chown, source, destination }: CopyArgs) -> Result<()> {
    let owner = chown.as_deref();
    let bar = bar("{spinner} {bytes} copied, {bytes_per_sec}");
    let progress = |count| bar.inc(count as u64);
    match (in_guest(&source), in_guest(&destination)) {
        (None, Some((name, path))) if source == "-" => {
            check_binary_stdin()?;
            Ok(client.unpack_archive(&name, std::io::stdin(), &path, owner, progress).await?)
        }
        (None, Some((name, path))) => Ok(client.copy_in(&name, source.as_ref(), &path, owner, progress).await?),
        (Some(_), None) if owner.is_some() => bail!("--chown is for a copy into a sandbox; what comes out is yours"),
        (Some((name, path)), None) if destination == "-" => {
            Ok(client.pack_archive(&name, &path, binary_stdout()?, progress).await?)
        }
        (Some((name, path)), None) => Ok(client.copy_out(&name, &path, destination.as_ref(), progress).await?),
        _ => bail!("exactly one of {source:?} and {destination:?} must be in a sandbox; write it as S:PATH"),
    }
}
