//! What the host's own network is like, now.

use std::net::{SocketAddr, SocketAddrV6};

use berth_model::text;
use nix::net::if_::if_nametoindex;
use resolv_conf::{Config, ScopedIp};
use tracing::warn;

const RESOLV_CONF: &str = "/etc/resolv.conf";
const DNS_PORT: u16 = 53;

/// With none, every query fails.
pub fn system_resolvers() -> Vec<SocketAddr> {
    resolver_config().nameservers.into_iter().filter_map(with_scope).collect()
}

/// The domains in which the host tries short names.
pub fn search_domains() -> Vec<String> {
    resolver_config().get_last_search_or_domain().flat_map(|domain| text::host_name(domain)).collect()
}

fn resolver_config() -> Config {
    match std::fs::read(RESOLV_CONF) {
        // As in the C library, a line that is not understood spoils no other.
        Ok(text) => Config::parse_with_errors(&text).0,
        Err(error) => {
            warn!(%error, "cannot read {RESOLV_CONF}");
            Config::new()
        }
    }
}

/// A link-local address means nothing without the interface that follows its `%`.
fn with_scope(server: ScopedIp) -> Option<SocketAddr> {
    let ScopedIp::V6(address, Some(scope)) = server else { return Some(SocketAddr::new(server.into(), DNS_PORT)) };
    match scope.parse().or_else(|_| if_nametoindex(scope.as_str())) {
        Ok(index) => Some(SocketAddrV6::new(address, DNS_PORT, 0, index).into()),
        Err(error) => {
            warn!(%error, %address, scope, "cannot find the interface of a resolver");
            None
        }
    }
}
