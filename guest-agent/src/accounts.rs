//! Users and groups, from the image's own files. A static program cannot use the C library's look-ups.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;

use berth_protocol::accounts::{self, User};
use berth_protocol::{Code, Refusal};
use tracing::warn;

/// An account file's text; empty if there is none.
pub fn read(path: &str) -> String {
    // Room for a usual file, so that one read takes it.
    let mut bytes = Vec::with_capacity(8 << 10);
    // A FIFO in its place must not stop the agent.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    if let Err(error) = file.and_then(|file| file.take(16 << 20).read_to_end(&mut bytes))
        && error.kind() != ErrorKind::NotFound
    {
        warn!(path, %error, "cannot read the accounts");
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

pub fn find(user: &str) -> Result<User, accounts::Unknown> {
    accounts::find(user, &read("/etc/passwd"), &read("/etc/group"))
}

pub fn find_or_refuse(user: &str) -> Result<User, Refusal> {
    find(user).map_err(|error| Refusal::new(Code::NoSuchUser, error))
}
