//! A published port.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A host address that leads to a port in the guest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    pub host: SocketAddr,
    pub guest: u16,
}

#[derive(Debug, thiserror::Error)]
#[error("write a TCP port as [[ADDRESS:]HOST_PORT:]GUEST_PORT, such as 8080:80")]
pub struct BadPort;

impl FromStr for Port {
    type Err = BadPort;

    fn from_str(text: &str) -> Result<Self, BadPort> {
        let mut parts = text.strip_suffix("/tcp").unwrap_or(text).rsplitn(3, ':');
        let Some(Ok(guest @ 1..)) = parts.next().map(str::parse::<u16>) else { return Err(BadPort) };
        let host_port = match parts.next() {
            Some(port) => port.parse().map_err(|_| BadPort)?,
            None => guest,
        };
        let address = match parts.next() {
            Some(address) => address.trim_matches(['[', ']']).parse().map_err(|_| BadPort)?,
            None => IpAddr::from(Ipv4Addr::LOCALHOST),
        };
        Ok(Self { host: SocketAddr::new(address, host_port), guest })
    }
}
