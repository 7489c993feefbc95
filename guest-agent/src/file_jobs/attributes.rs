//! The extended attributes that users may set.

use std::fs::File;
use std::io;
use std::path::Path;

use berth_protocol::UserAttributes;
use xattr::FileExt;

const PREFIX: &str = "user.";
/// Of names and values in one entry. ext4 holds a quarter of it, and tmpfs any amount.
const MAX_BYTES: usize = 16 << 10;

/// There are none on a file that has gone, that this user may not read, or whose file system has none.
pub fn read(path: &Path) -> io::Result<UserAttributes> {
    match read_all(path) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EACCES | libc::ENOTSUP)) => {
            Ok(UserAttributes::new())
        }
        attributes => attributes,
    }
}

fn read_all(path: &Path) -> io::Result<UserAttributes> {
    let mut attributes = UserAttributes::new();
    let mut bytes = 0;
    for whole_name in xattr::list(path)? {
        let Some(name) = whole_name.to_str().and_then(|name| name.strip_prefix(PREFIX)) else { continue };
        let Some(value) = xattr::get(path, &whole_name)? else { continue };
        let value = String::from_utf8_lossy(&value);
        bytes += whole_name.len() + value.len();
        if bytes > MAX_BYTES {
            break;
        }
        attributes.insert(name.into(), value.into());
    }
    Ok(attributes)
}

pub fn write(file: &File, attributes: &UserAttributes) -> io::Result<()> {
    attributes.iter().try_for_each(|(name, value)| file.set_xattr(format!("{PREFIX}{name}"), value.as_bytes()))
}
