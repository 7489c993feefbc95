//! What the host's own network is like, now.

use std::net::{IpAddr, SocketAddr};

use tracing::warn;

const RESOLV_CONF: &str = "/etc/resolv.conf";
const DNS_PORT: u16 = 53;

/// The addresses of this host's interfaces.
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

/// With none, every query fails.
pub fn system_resolvers() -> Vec<SocketAddr> {
    match std::fs::read(RESOLV_CONF) {
        Ok(text) => {
            // As in the C library, a line that is not understood spoils no other.
            let (config, _) = resolv_conf::Config::parse_with_errors(&text);
            config.nameservers.into_iter().map(|server| SocketAddr::new(server.into(), DNS_PORT)).collect()
        }
        Err(error) => {
            warn!(%error, "cannot read {RESOLV_CONF}");
            Vec::new()
        }
    }
}
