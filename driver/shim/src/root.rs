//! Makes a berth image of the root that containerd has prepared, once for each of its images.
//!
//! Each has a note in the home, which names the folder that it was made from. It lasts for as long as that does.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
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
    // Whoever has the lock is making this image.
    let _lock = File::open(&origin).and_then(|origin| origin.lock().map(|()| origin))?;
    if let Some(image) = store.find(&Source::Named(name.clone()))? {
        return Ok(image);
    }
    write_note(client, &key, &origin).context("noting where an image is from")?;
    let root = open_root(bundle, mounts)?;
    Ok(store.import_folder(&name, Path::new(&format!("/proc/self/fd/{}", root.as_raw_fd())))?)
}

/// It is mounted nowhere, so that a long conversion outlasts a request that times out and takes the bundle away.
fn open_root(bundle: &Bundle, mounts: &[Mount]) -> Result<File> {
    let root = bundle.folder.join(bundle.spec.root().as_ref().context("the container has no root")?.path());
    match mounts {
        [] => File::open(&root).with_context(|| format!("opening {}", root.display())),
        [Mount { type_, source, options, .. }] => {
            containerd_shim::mount::mount_rootfs(Some(type_), Some(source), options, &root)?;
            let opened = File::open(&root);
            umount2(&root, MntFlags::MNT_DETACH).context("unmounting the container's root")?;
            Ok(opened?)
        }
        _ => bail!("the container's root is made of several mounts; use the overlayfs snapshotter"),
    }
}

/// It is a link, which is made in one step.
fn write_note(client: &Client, key: &str, origin: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(notes(client))?;
    match symlink(origin, notes(client).join(key)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made,
    }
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
