//! The authorities that the host trusts.

use std::io;

use berth_protocol::SYSTEM_BUNDLES;

/// In PEM. It is empty if the host has none.
pub fn system_authorities() -> io::Result<Vec<u8>> {
    for path in SYSTEM_BUNDLES {
        match std::fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            read => return read.map_err(|error| io::Error::new(error.kind(), format!("{path}: {error}"))),
        }
    }
    Ok(Vec::new())
}
