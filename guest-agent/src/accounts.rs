//! Users and groups, from the image's own files. A static program cannot use the C library's look-ups.

use crate::files::read_text;
use berth_protocol::accounts::{self, User};
use berth_protocol::{Code, Refusal};

pub fn find(user: &str) -> Result<User, accounts::Unknown> {
    accounts::find(user, &read_text("/etc/passwd"), &read_text("/etc/group"))
}

pub fn find_or_refuse(user: &str) -> Result<User, Refusal> {
    find(user).map_err(|error| Refusal::new(Code::NoSuchUser, error))
}
