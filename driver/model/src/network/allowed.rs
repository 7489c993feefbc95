//! Which names a guest may look up, and which addresses the keeper dials for it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use berth_protocol::{HOST_ALIAS, HOST_ALIAS_ADDRESS};
use serde::{Deserialize, Serialize};

use super::ranges;
use super::rule::{Host, Rule};
use crate::error::{Error, Result};
use crate::transport::Transport;

pub(super) const PUBLIC_RULE: &str = "--net public";

/// What a sandbox may reach.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    /// Every name, and every public address.
    pub public: bool,
    pub allow: Vec<Rule>,
}

impl FromStr for Network {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "none" => Ok(Self::none()),
            "public" => Ok(Self::public()),
            _ => Err(Error::invalid(format!("{text:?} is no network; choose none or public"))),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Verdict {
    /// The address to dial; `None` if the connection is denied.
    pub dial: Option<SocketAddr>,
    pub name: Option<String>,
    pub rule: String,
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
        match self {
            Self { public: true, .. } => "not a public address",
            Self { allow, .. } if allow.is_empty() => "--net none",
            _ => "not listed",
        }
    }

    /// `name` is in lower case, with no final dot.
    pub fn may_resolve(&self, name: &str) -> bool {
        self.public || self.allow.iter().any(|rule| rule.covers_name(name))
    }

    /// `names` are those that the keeper itself has resolved to this address, and `own` are the host's addresses.
    pub fn decide(&self, to: SocketAddr, names: &[String], own: &[IpAddr]) -> Verdict {
        self.decide_for(Transport::Tcp, to, names, own)
    }

    pub(super) fn decide_for(&self, transport: Transport, to: SocketAddr, names: &[String], own: &[IpAddr]) -> Verdict {
        let to = SocketAddr::new(to.ip().to_canonical(), to.port());
        if to.ip() == HOST_ALIAS_ADDRESS {
            return self.decide_host_alias(transport, to.port());
        }
        let public = ranges::is_public(to.ip(), own);
        let latest_name = names.last().cloned();
        for rule in self.rules_for(transport, to.port()) {
            // Whoever controls a name chooses its addresses, so a name opens only public ones.
            if public && let Some(name) = names.iter().find(|name| rule.covers_name(name)) {
                return Verdict { dial: Some(to), name: Some(name.clone()), rule: rule.to_string() };
            }
            let opens = match rule.host {
                Host::Range(range) => ranges::opens(range, to.ip()),
                Host::Public => public,
                Host::Name(_) | Host::Below(_) => false,
            };
            if opens {
                return Verdict { dial: Some(to), name: latest_name, rule: rule.to_string() };
            }
        }
        if self.public && public && transport.is_tcp() {
            return Verdict { dial: Some(to), name: latest_name, rule: PUBLIC_RULE.into() };
        }
        Verdict { dial: None, name: latest_name, rule: self.default_rule_for(transport).into() }
    }

    fn default_rule_for(&self, transport: Transport) -> &'static str {
        if transport.is_tcp() { self.default_rule() } else { "not listed with udp:" }
    }

    /// No wildcard or range opens the host's loopback.
    fn decide_host_alias(&self, transport: Transport, port: u16) -> Verdict {
        let name = Some(HOST_ALIAS.into());
        match self.rules_for(transport, port).find(|rule| rule.host == Host::Name(HOST_ALIAS.into())) {
            Some(rule) => Verdict { dial: Some((Ipv4Addr::LOCALHOST, port).into()), name, rule: rule.to_string() },
            None => Verdict { dial: None, name, rule: self.default_rule_for(transport).into() },
        }
    }

    pub(super) fn rules_for(&self, transport: Transport, port: u16) -> impl Iterator<Item = &Rule> {
        self.allow.iter().filter(move |rule| rule.transport == transport && rule.covers_port(port))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dial(network: &Network, to: &str, name: &str) -> Option<String> {
        network
            .decide(to.parse().unwrap(), &[name.into()], &["93.184.216.1".parse().unwrap()])
            .dial
            .map(|to| to.to_string())
    }

    fn only(rules: &[&str]) -> Network {
        Network::only(rules.iter().map(|rule| rule.parse().unwrap()).collect())
    }

    #[test]
    fn public_refuses_every_spelling_of_what_is_not() {
        let v4 = [
            "127.0.0.1",
            "0.0.0.0",
            "10.1.2.3",
            "100.100.100.200",
            "169.254.169.254",
            "172.31.0.1",
            "192.168.127.254",
            "255.255.255.255",
            "93.184.216.1",
        ];
        let spelled = v4.iter().flat_map(|v4| {
            [format!("{v4}:80"), format!("[::ffff:{v4}]:80"), format!("[::{v4}]:80"), format!("[64:ff9b::{v4}]:80")]
        });
        for to in spelled.chain(
            ["[::1]:80", "[::]:80", "[fe80::1]:80", "[fd00:ec2::254]:80", "[2002:7f00:1::]:80", "[ff02::1]:80"]
                .map(Into::into),
        ) {
            assert_eq!(dial(&Network::public(), &to, "any.example"), None, "{to}");
        }
        assert_eq!(dial(&Network::public(), "[::ffff:93.184.216.34]:80", "").unwrap(), "93.184.216.34:80");
        assert!(dial(&Network::public(), "[2606:2800::1]:443", "").is_some());
        assert_eq!(dial(&Network::none(), "93.184.216.34:80", ""), None);
    }

    #[test]
    fn with_rules_only_what_is_listed_is_reachable() {
        let network = only(&["PyPI.org:443", "*.example.com", "10.0.0.0/8:5432", "[fd00::1]:22"]);
        for (to, name, allowed) in [
            ("93.184.216.34:443", "pypi.org", true),
            ("93.184.216.34:80", "pypi.org", false),
            ("93.184.216.34:80", "a.b.example.com", true),
            ("93.184.216.34:80", "example.com", false),
            ("93.184.216.34:80", "badexample.com", false),
            ("10.9.9.9:5432", "", true),
            ("10.9.9.9:22", "", false),
            ("[fd00::1]:22", "", true),
            ("169.254.169.254:80", "rebound.example.com", false),
        ] {
            assert_eq!(dial(&network, to, name).is_some(), allowed, "{to} as {name}");
        }
        assert!(network.may_resolve("pypi.org") && !network.may_resolve("evil.org"));
    }

    #[test]
    fn only_the_alias_by_name_opens_the_hosts_loopback() {
        assert_eq!(dial(&only(&["host.berth.internal:8080"]), "192.168.127.254:8080", "").unwrap(), "127.0.0.1:8080");
        assert_eq!(
            dial(
                &only(&["host.berth.internal:8080", "*.internal", "192.168.0.0/16"]),
                "192.168.127.254:22",
                HOST_ALIAS
            ),
            None
        );
    }

    #[test]
    fn a_wide_range_opens_neither_loopback_nor_metadata() {
        for to in ["127.0.0.1:80", "0.0.0.0:80", "[::1]:80", "169.254.169.254:80"] {
            assert_eq!(dial(&only(&["0.0.0.0/0", "::/0"]), to, ""), None, "{to}");
        }
        assert!(dial(&only(&["169.254.1.1"]), "169.254.1.1:80", "").is_some());
    }

    #[test]
    fn a_rule_reads_back_as_written_or_is_refused() {
        for text in [
            "a.org",
            "*.a.org:1",
            "1.2.3.0/24:80",
            "fd00::/8",
            "[fd00::/8]:80",
            "udp:[fd00::/8]:53",
            "udp:public",
            "udp:53",
        ] {
            assert_eq!(text.parse::<Rule>().unwrap().to_string(), text);
        }
        for text in ["", "*", "a..b", "a.org:0", "a.org:70000", "1.2.3.999", "1.2.3.0/33", "http://a.org", "a b"] {
            assert!(text.parse::<Rule>().is_err(), "{text}");
        }
    }
}
