//! Makes a berth image of the root that containerd has prepared, once for each of its images.
//!
//! Each has a note in the home, which names the folder that it was made from. It lasts for as long as that does.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use berth_client::Client;
use berth_client::image::{self, Digest, Image, Reference, Source};
use containerd_shim::protos::api::Mount;
use nix::mount::{MntFlags, umount2};

use crate::bundle::Bundle;
use crate::cgroups::unless_absent;

/// No registry has this name, so it is never pulled.
const REPOSITORY: &str = "containerd.invalid/root";
const KEY_DIGITS: usize = 24;

fn notes(client: &Client) -> PathBuf {
    client.settings().home.join("containerd")
}

/// It changes if the folder is made again, as when containerd's state has been wiped.
fn key(origin: &Path) -> io::Result<String> {
    let found = origin.metadata()?;
    let identity = format!("{} {} {}.{}", origin.display(), found.ino(), found.ctime(), found.ctime_nsec());
    Ok(Digest::of(identity.as_bytes()).hex()[..KEY_DIGITS].into())
}

/// The top layer of an image, if the root is that image unchanged.
fn top_layer(mounts: &[Mount]) -> Option<PathBuf> {
    let [Mount { type_, options, .. }] = mounts else { return None };
    let option = |name: &str| options.iter().find_map(|option| option.strip_prefix(name));
    let is_unchanged = option("upperdir=").is_none_or(|upper| fs::read_dir(upper).is_ok_and(|all| all.count() == 0));
    option("lowerdir=")?.split(':').next().filter(|_| type_ == "overlay" && is_unchanged).map(PathBuf::from)
}

/// It blocks, also while another shim makes the same image.
pub fn image(client: &Client, bundle: &Bundle, mounts: &[Mount]) -> Result<Image> {
    let origin = top_layer(mounts).unwrap_or_else(|| bundle.folder.join("config.json"));
    let key = key(&origin).with_context(|| format!("reading {}", origin.display()))?;
    let name: Reference = format!("{REPOSITORY}:{key}").parse()?;
    let store = client.images();
    if let Some(image) = store.find(&Source::Named(name.clone()))? {
        return Ok(image);
    }
    let _note = write_note(client, &key, &origin).context("noting where an image is from")?;
    let root = bundle.folder.join(bundle.spec.root().as_ref().context("the container has no root")?.path());
    match mounts {
        [] => Ok(store.import_folder(&name, &root)?),
        [Mount { type_, source, options, .. }] => {
            containerd_shim::mount::mount_rootfs(Some(type_), Some(source), options, &root)?;
            let image = store.import_folder(&name, &root);
            umount2(&root, MntFlags::MNT_DETACH).context("unmounting the container's root")?;
            Ok(image?)
        }
        _ => bail!("the container's root is made of several mounts; use the overlayfs snapshotter"),
    }
}

/// Returns it locked.
fn write_note(client: &Client, key: &str, origin: &Path) -> Result<File> {
    std::os::unix::fs::DirBuilderExt::mode(fs::DirBuilder::new().recursive(true), 0o700).create(notes(client))?;
    let path = notes(client).join(key);
    // One step, so that no note is ever empty.
    match std::os::unix::fs::symlink(origin, &path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error.into()),
        _ => {}
    }
    let origin = File::open(origin)?;
    origin.lock()?;
    Ok(origin)
}

/// Removes the images that containerd no longer has and no sandbox uses. It blocks.
pub fn collect(client: &Client) -> Result<()> {
    let entries = match fs::read_dir(notes(client)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        entries => entries?,
    };
    let mut has_removed = false;
    for entry in entries {
        has_removed |= collect_one(client, &entry?.path())?;
    }
    if has_removed {
        // They are known only by a hash, and those that are still of use are soon made again.
        client.home().templates().clear()?;
    }
    Ok(())
}

fn collect_one(client: &Client, note: &Path) -> Result<bool> {
    let noted = note.file_name().unwrap_or_default().to_string_lossy();
    match fs::read_link(note).and_then(|origin| key(&origin)) {
        Ok(key) if key == noted => return Ok(false),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
        _ => {}
    }
    match client.images().remove(&format!("{REPOSITORY}:{noted}")) {
        Err(image::Error::InUse(_)) => return Ok(false),
        Ok(_) | Err(image::Error::NotStored(_)) => unless_absent(fs::remove_file(note))?,
        Err(error) => return Err(error.into()),
    }
    Ok(true)
}
