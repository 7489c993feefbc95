//! One `--allow` or `--deny`: a name, a `*.` wildcard, an address or a range, with an optional port and `udp:`.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::ranges;
use crate::error::{Error, Result};
use crate::transport::Transport;

const PUBLIC: &str = "public";

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Host {
    Name(String),
    /// Every name that ends in this, which begins with a dot.
    Below(String),
    Range(IpNet),
    /// Every name, and every public address. For TCP that is no rule, but [`Network::public`](crate::Network::public).
    Public,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    pub(super) host: Host,
    pub(super) port: Option<u16>,
    /// A denial of TCP holds for UDP too.
    pub(super) transport: Transport,
}

impl Host {
    fn parse(text: &str) -> Option<Self> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        if let Ok(range) = bare.parse() {
            return Some(Self::Range(range));
        }
        if let Ok(address) = bare.parse::<IpAddr>() {
            return Some(Self::Range(address.to_canonical().into()));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        match name.strip_prefix("*.") {
            Some(domain) if is_domain(domain) => Some(Self::Below(format!(".{domain}"))),
            None if is_domain(&name) => Some(Self::Name(name)),
            _ => None,
        }
    }
}

pub(super) fn is_domain(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..64).contains(&label.len()) && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    // A name that ends in a number is a mistyped address.
    let ends_in_number = name.rsplit('.').next().is_some_and(|last| last.parse::<u64>().is_ok());
    name.split('.').all(is_label) && !ends_in_number
}

/// A proxy would take the others for an address, for itself, or for one of its neighbours.
pub(super) fn looks_public(name: &str) -> bool {
    let Some((_, top)) = name.rsplit_once('.') else { return false };
    is_domain(name)
        && top.starts_with(|first: char| first.is_ascii_alphabetic())
        && !["localhost", "localdomain", "local", "internal"].contains(&top)
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // To a released berth, `udp:53` is a port of the host `udp`.
        Self::parse_tcp(text).or_else(|| Self::parse_udp(text)).ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} is no rule; write a name, *.name, an address or a CIDR range, with an optional :PORT"
            ))
        })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Below(suffix) => write!(f, "*{suffix}"),
            Self::Range(range) => write!(f, "{range}"),
            Self::Public => f.write_str(PUBLIC),
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_udp() {
            f.write_str("udp:")?;
        }
        match (&self.host, self.port) {
            (Host::Range(IpNet::V6(range)), Some(port)) => write!(f, "[{range}]:{port}"),
            (host, Some(port)) => write!(f, "{host}:{port}"),
            (host, None) => write!(f, "{host}"),
        }
    }
}

impl TryFrom<String> for Rule {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

impl Rule {
    fn parse_tcp(text: &str) -> Option<Self> {
        if let Some(host) = Host::parse(text) {
            return Some(Self { host, port: None, transport: Transport::Tcp });
        }
        let (host, port) = text.rsplit_once(':')?;
        let port = port.parse::<u16>().ok().filter(|port| *port > 0)?;
        Some(Self { host: Host::parse(host)?, port: Some(port), transport: Transport::Tcp })
    }

    fn parse_udp(text: &str) -> Option<Self> {
        let (_, rest) = text.split_once(':').filter(|(word, _)| word.eq_ignore_ascii_case("udp"))?;
        let Self { host, port, .. } = Self::parse_tcp(rest)?;
        let host = if host == Host::Name(PUBLIC.into()) { Host::Public } else { host };
        Some(Self { host, port, transport: Transport::Udp })
    }

    pub fn is_udp(&self) -> bool {
        self.transport == Transport::Udp
    }

    /// Whether, as an `--allow`, it opens the host or an address that is not public. `own` are the host's addresses.
    pub fn opens_private(&self, own: &[IpAddr]) -> bool {
        match &self.host {
            Host::Range(range) => !ranges::is_all_public(*range, own),
            // A proxy would resolve these among its neighbours.
            Host::Name(name) => !looks_public(name),
            Host::Below(suffix) => !looks_public(&format!("any{suffix}")),
            Host::Public => false,
        }
    }

    pub(super) fn covers_port(&self, port: u16) -> bool {
        self.port.is_none_or(|own| own == port)
    }

    pub(super) fn covers_name(&self, name: &str) -> bool {
        match &self.host {
            Host::Name(allowed) => name == allowed,
            Host::Below(suffix) => name.ends_with(suffix),
            Host::Range(_) => false,
            Host::Public => true,
        }
    }
}
