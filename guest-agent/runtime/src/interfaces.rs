//! This machine's network interfaces.

use std::net::IpAddr;

pub fn own_addresses() -> nix::Result<Vec<IpAddr>> {
    let mut addresses = Vec::new();
    for address in nix::ifaddrs::getifaddrs()?.filter_map(|interface| interface.address) {
        if let Some(v4) = address.as_sockaddr_in() {
            addresses.push(v4.ip().into());
        } else if let Some(v6) = address.as_sockaddr_in6() {
            addresses.push(v6.ip().into());
        }
    }
    Ok(addresses)
}
