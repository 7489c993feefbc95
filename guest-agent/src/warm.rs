//! Does, in a guest that is to become a template, what each sandbox from it would otherwise do at its start.
//!
//! What is read here is in the template's memory, which those sandboxes share. None of the image's programs is run.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;

use berth_protocol::TEMPLATE_OPTION;
use tracing::warn;

use crate::files::{put, read_text};

/// What nearly every command of an image needs.
const USUAL_FILES: [&str; 8] = [
    "/etc/passwd",
    "/etc/group",
    "/etc/ld.so.cache",
    "/bin/sh",
    "/lib64/ld-linux-x86-64.so.2",
    "/lib/x86_64-linux-gnu/libc.so.6",
    "/lib64/libc.so.6",
    "/lib/ld-musl-x86_64.so.1",
];
const MAX_FILE: u64 = 3 << 20;

pub fn if_for_template() {
    if !read_text("/proc/cmdline").split_whitespace().any(|option| option == TEMPLATE_OPTION) {
        return;
    }
    for path in USUAL_FILES {
        match cache(path) {
            Err(error) if error.kind() != ErrorKind::NotFound => warn!(path, %error, "cannot read a file ahead"),
            _ => {}
        }
    }
    // The first file that is written makes /etc on the disk, and reads ext4's tables. Each sandbox writes this anew.
    if let Err(error) = put("/etc/hostname", 0o644, "berth\n") {
        warn!(%error, "cannot write /etc/hostname ahead");
    }
}

fn cache(path: &str) -> io::Result<()> {
    // The image may have a device there, or a link to one of the kernel's files that waits.
    if std::fs::metadata(path)?.is_file() {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        io::copy(&mut file.take(MAX_FILE), &mut io::sink())?;
    }
    Ok(())
}
