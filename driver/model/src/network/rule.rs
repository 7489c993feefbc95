//! One `--allow` or `--deny`: a name, a `*.` wildcard, an address or a range, with an optional port.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Host {
    Name(String),
    /// Every name that ends in this, which begins with a dot.
    Below(String),
    Range(IpNet),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    pub(super) host: Host,
    pub(super) port: Option<u16>,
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

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(host) = Host::parse(text) {
            return Ok(Self { host, port: None });
        }
        if let Some((host, port)) = text.rsplit_once(':')
            && let Some(host) = Host::parse(host)
            && let Ok(port @ 1..) = port.parse::<u16>()
        {
            return Ok(Self { host, port: Some(port) });
        }
        Err(Error::invalid(format!(
            "{text:?} is no rule; write a name, *.name, an address or a CIDR range, with an optional :PORT"
        )))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Name(name) => f.write_str(name),
            Host::Below(suffix) => write!(f, "*{suffix}"),
            Host::Range(IpNet::V6(range)) if self.port.is_some() => write!(f, "[{range}]"),
            Host::Range(range) => write!(f, "{range}"),
        }?;
        match self.port {
            Some(port) => write!(f, ":{port}"),
            None => Ok(()),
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
    pub(super) fn covers_port(&self, port: u16) -> bool {
        self.port.is_none_or(|own| own == port)
    }

    pub(super) fn covers_name(&self, name: &str) -> bool {
        match &self.host {
            Host::Name(allowed) => name == allowed,
            Host::Below(suffix) => name.ends_with(suffix),
            Host::Range(_) => false,
        }
    }
}
