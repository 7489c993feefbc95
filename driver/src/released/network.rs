//! What a sandbox may reach, and what reaches it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use berth_model::Transport;
use berth_model::Verdict;
use serde::{Deserialize, Serialize};

/// One `--allow`: a name, a `*.` wildcard, an address or a range, with an optional port.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Rule(pub(crate) berth_model::Rule);

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

/// What a sandbox may reach.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    /// Every name, and every public address.
    pub public: bool,
    pub allow: Vec<Rule>,
}

impl Network {
    pub fn none() -> Self {
        Self::only(Vec::new())
    }

    pub fn public() -> Self {
        Self { public: true, allow: Vec::new() }
    }

    pub fn only(allow: Vec<Rule>) -> Self {
        Self { public: false, allow }
    }

    /// The rule for whatever nothing allows.
    pub fn default_rule(&self) -> &'static str {
        self.to_model().default_rule()
    }

    /// `name` is in lower case, with no final dot.
    pub fn may_resolve(&self, name: &str) -> bool {
        self.to_model().may_resolve(name)
    }

    /// `names` are those that the keeper itself has resolved to this address, and `own` are the host's addresses.
    pub fn decide(&self, to: SocketAddr, names: &[String], own: &[IpAddr]) -> Verdict {
        self.to_model().decide(to, names, own)
    }

    pub(crate) fn to_model(&self) -> berth_model::Network {
        berth_model::Network { public: self.public, allow: self.allow.iter().map(|rule| rule.0.clone()).collect() }
    }
}

impl From<berth_model::Network> for Network {
    fn from(network: berth_model::Network) -> Self {
        Self { public: network.public, allow: network.allow.into_iter().map(Rule).collect() }
    }
}

/// A host address that leads to a port in the guest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    pub host: SocketAddr,
    pub guest: u16,
}

impl Port {
    pub(crate) fn for_udp(self) -> berth_model::Port {
        berth_model::Port { transport: Transport::Udp, ..self.into() }
    }
}

impl From<Port> for berth_model::Port {
    fn from(port: Port) -> Self {
        Self { host: port.host, guest: port.guest, transport: Transport::Tcp }
    }
}

impl From<berth_model::Port> for Port {
    fn from(port: berth_model::Port) -> Self {
        Self { host: port.host, guest: port.guest }
    }
}
