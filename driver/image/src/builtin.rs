//! The `builtin` image: a static busybox and the files under `images/builtin`.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use tar::{EntryType, Header};

use crate::configuration::{Config, Configuration};
use crate::digest::Digest;
use crate::error::{Error, at};
use crate::oci::{Layer, Plan};

/// The first of `preferred` and the usual places that holds a program with no dynamic loader.
pub fn find_busybox(preferred: &[PathBuf]) -> Option<PathBuf> {
    let usual = ["/bin/busybox", "/usr/bin/busybox", "/bin/busybox.static", "/usr/sbin/busybox"].map(PathBuf::from);
    let is_static =
        |bytes: Vec<u8>| bytes.starts_with(b"\x7fELF") && !bytes.windows(4).take(2048).any(|text| text == b"/ld-");
    preferred.iter().chain(&usual).find(|path| std::fs::read(path).is_ok_and(is_static)).cloned()
}

/// The image, and its one layer.
pub fn make(busybox: &Path) -> Result<(Plan, Vec<u8>), Error> {
    let layer = layer(busybox).map_err(at(busybox))?;
    let (digest, size) = (Digest::of(&layer), layer.len() as u64);
    let config = Config { cmd: Some(vec!["sh".into()]), ..Config::default() };
    let config = Configuration { config, ..Configuration::default() };
    Ok((Plan { id: digest.clone(), config, layers: vec![Layer { digest, size, path: None }] }, layer))
}

fn layer(busybox: &Path) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    let mut add = |path: &str, kind, mode, owner, data: &[u8]| {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(owner);
        header.set_gid(owner);
        header.set_size(data.len() as u64);
        if kind == EntryType::Link {
            archive.append_link(&mut header, path, "bin/busybox")
        } else {
            archive.append_data(&mut header, path, data)
        }
    };
    for folder in ["dev", "proc", "sys", "run", "mnt", "usr/bin", "var/log"] {
        add(folder, EntryType::Directory, 0o755, 0, &[])?;
    }
    for (folder, mode, owner) in
        [("tmp", 0o1777, 0), ("var/tmp", 0o1777, 0), ("root", 0o700, 0), ("home/user", 0o755, 1000)]
    {
        add(folder, EntryType::Directory, mode, owner, &[])?;
    }
    add("etc/passwd", EntryType::Regular, 0o644, 0, include_bytes!("../../../images/builtin/passwd"))?;
    add("etc/group", EntryType::Regular, 0o644, 0, include_bytes!("../../../images/builtin/group"))?;
    add("bin/busybox", EntryType::Regular, 0o755, 0, &std::fs::read(busybox)?)?;
    add("usr/bin/env", EntryType::Link, 0o755, 0, &[])?;
    let applets = Command::new(busybox).arg("--list").output()?;
    if !applets.status.success() {
        return Err(io::Error::other(format!("listing its commands ended with {}", applets.status)));
    }
    for applet in String::from_utf8_lossy(&applets.stdout).lines() {
        add(&format!("bin/{applet}"), EntryType::Link, 0o755, 0, &[])?;
    }
    archive.into_inner()
}
