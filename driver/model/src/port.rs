//! A published port.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::transport::Transport;

/// A host address that leads to a port in the guest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    pub host: SocketAddr,
    pub guest: u16,
    #[serde(default, skip_serializing_if = "Transport::is_tcp")]
    pub transport: Transport,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GuestPort {
    pub number: u16,
    pub transport: Transport,
}

#[derive(Debug, thiserror::Error)]
#[error("write a port as [[ADDRESS:]HOST_PORT:]GUEST_PORT[/udp], such as 8080:80")]
pub struct BadPort;

impl Port {
    pub fn in_guest(&self) -> GuestPort {
        GuestPort { number: self.guest, transport: self.transport }
    }
}

impl FromStr for Port {
    type Err = BadPort;

    fn from_str(text: &str) -> Result<Self, BadPort> {
        let (text, transport) = Transport::split_off(text);
        let mut parts = text.rsplitn(3, ':');
        let Some(Ok(guest @ 1..)) = parts.next().map(str::parse::<u16>) else { return Err(BadPort) };
        let host_port = match parts.next() {
            Some(port) => port.parse().map_err(|_| BadPort)?,
            None => guest,
        };
        let address = match parts.next() {
            Some(address) => address.trim_matches(['[', ']']).parse().map_err(|_| BadPort)?,
            None => IpAddr::from(Ipv4Addr::LOCALHOST),
        };
        Ok(Self { host: SocketAddr::new(address, host_port), guest, transport })
    }
}

impl fmt::Display for GuestPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.number, self.transport.suffix())
    }
}
