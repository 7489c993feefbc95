//! Puts berth where a gateway looks for its driver.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::command::DRIVER_NAME;

/// Returns the link that leads to `program`.
pub fn install(program: &Path, folder: Option<PathBuf>, force: bool) -> Result<PathBuf> {
    let folder = match folder {
        Some(folder) => folder,
        None => {
            std::env::home_dir().context("there is no home folder; name a folder")?.join(".local/libexec/openshell")
        }
    };
    fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let link = folder.join(DRIVER_NAME);
    if link.canonicalize().is_ok_and(|target| target == program) {
        return Ok(link);
    }
    if link.symlink_metadata().is_ok() {
        if !force {
            bail!("{} is another driver; add --force to set it aside as {DRIVER_NAME}.before-berth", link.display());
        }
        fs::rename(&link, link.with_extension("before-berth"))?;
    }
    symlink(program, &link).with_context(|| format!("cannot make {}", link.display()))?;
    Ok(link)
}
