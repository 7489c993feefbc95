//! All that decides a connection: what is allowed, less what is denied.

use std::net::{IpAddr, SocketAddr};

use berth_protocol::{HOST_ALIAS, HOST_ALIAS_ADDRESS};

use super::allowed::{Network, PUBLIC_RULE, Verdict};
use super::ranges;
use super::rule::{Host, Rule, looks_public};
use crate::transport::Transport;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Policy {
    pub network: Network,
    /// Each wins over all that `network` allows.
    pub deny: Vec<Rule>,
}

impl From<Network> for Policy {
    fn from(network: Network) -> Self {
        Self { network, deny: Vec::new() }
    }
}

fn denial(rule: &Rule) -> String {
    format!("--deny {rule}")
}

impl Policy {
    /// The rule that keeps a name from being looked up, if any. `name` is in lower case, with no final dot.
    pub fn forbids_name(&self, name: &str) -> Option<String> {
        if let Some(rule) =
            self.deny.iter().find(|rule| rule.port.is_none() && !rule.is_udp() && rule.covers_name(name))
        {
            return Some(denial(rule));
        }
        // A dot inside a label must not pass for the border of an allowed domain.
        let is_escaped = name.contains('\\');
        let is_allowed = name == HOST_ALIAS || (!is_escaped && self.network.may_resolve(name));
        (!is_allowed).then(|| self.network.default_rule().into())
    }

    /// As [`Network::decide`]. An address is denied if any of its names is.
    pub fn decide(&self, transport: Transport, to: SocketAddr, names: &[String], own: &[IpAddr]) -> Verdict {
        let verdict = self.network.decide_for(transport, to, names, own);
        let address = to.ip().to_canonical();
        let alias = (address == HOST_ALIAS_ADDRESS).then_some(HOST_ALIAS);
        for rule in self.denials(transport, to.port()) {
            if rule.host == Host::Public {
                if ranges::is_public(address, own) {
                    return Verdict { dial: None, rule: denial(rule), ..verdict };
                }
                continue;
            }
            if let Some(name) = names.iter().map(String::as_str).chain(alias).find(|name| rule.covers_name(name)) {
                return Verdict { dial: None, name: Some(name.into()), rule: denial(rule) };
            }
            if let Host::Range(range) = rule.host
                && (ranges::leads_into(range, address) || verdict.dial.is_some_and(|real| range.contains(&real.ip())))
            {
                return Verdict { dial: None, rule: denial(rule), ..verdict };
            }
        }
        verdict
    }

    fn denials(&self, transport: Transport, port: u16) -> impl Iterator<Item = &Rule> {
        self.deny.iter().filter(move |rule| (transport == Transport::Udp || !rule.is_udp()) && rule.covers_port(port))
    }

    /// For TCP to a name that only a proxy can resolve. `to` stands for it in the guest.
    pub fn decide_by_name(&self, to: SocketAddr, name: &str) -> Verdict {
        let covers = |rule: &&Rule| rule.covers_name(name);
        let (dial, rule) = if let Some(rule) = self.denials(Transport::Tcp, to.port()).find(covers) {
            (None, denial(rule))
        } else if let Some(rule) = self.network.rules_for(Transport::Tcp, to.port()).find(covers) {
            (Some(to), rule.to_string())
        } else if self.network.public && looks_public(name) {
            (Some(to), PUBLIC_RULE.into())
        } else {
            (None, self.network.default_rule().into())
        };
        Verdict { dial, name: Some(name.into()), rule }
    }

    /// The denial of public addresses that a name with no known address could get around.
    pub fn unverifiable_denial(&self, port: u16) -> Option<String> {
        let concerns = |rule: &&Rule| matches!(rule.host, Host::Range(range) if ranges::has_public(range));
        let rule = self.denials(Transport::Tcp, port).find(concerns)?;
        Some(format!("{}, since the host cannot resolve the name", denial(rule)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn public_with(allow: &[&str], deny: &[&str]) -> Policy {
        let parse = |rules: &[&str]| rules.iter().map(|rule| rule.parse().unwrap()).collect();
        Policy { network: Network { public: true, allow: parse(allow) }, deny: parse(deny) }
    }

    #[test]
    fn a_denial_wins_in_every_spelling() {
        let allow = ["10.0.0.0/8", "bad.example", "host.berth.internal"];
        let deny = [
            "10.9.0.0/16",
            "bad.example",
            "*.mail.example:25",
            "93.184.216.7",
            "host.berth.internal:22",
            "127.0.0.1:23",
        ];
        let policy = public_with(&allow, &deny);
        for (to, name, allowed) in [
            ("10.1.0.1:80", "", true),
            ("10.9.0.1:80", "", false),
            ("93.184.216.34:80", "good.example", true),
            ("93.184.216.34:80", "bad.example", false),
            ("93.184.216.34:25", "a.mail.example", false),
            ("93.184.216.34:587", "a.mail.example", true),
            ("93.184.216.7:80", "good.example", false),
            ("[::ffff:93.184.216.7]:80", "", false),
            ("[64:ff9b::93.184.216.7]:80", "", false),
            ("192.168.127.254:80", "", true),
            ("192.168.127.254:22", "", false),
            ("192.168.127.254:23", "", false),
        ] {
            assert_eq!(
                policy.decide(Transport::Tcp, to.parse().unwrap(), &[name.into()], &[]).dial.is_some(),
                allowed,
                "{to} {name}"
            );
        }
        assert_eq!(policy.forbids_name("bad.example").unwrap(), "--deny bad.example");
        assert_eq!(policy.forbids_name("a.mail.example"), None);
    }

    #[test]
    fn udp_needs_a_rule_of_its_own_and_meets_every_denial() {
        let allow = ["udp:public:123", "udp:10.0.0.0/8", "udp:quic.example:443", "10.1.0.1"];
        let policy = public_with(&allow, &["10.9.0.0/16", "udp:93.184.216.7"]);
        for (to, name, tcp, udp) in [
            ("93.184.216.34:123", "", true, true),
            ("192.168.0.1:123", "", false, false),
            ("192.168.127.254:123", HOST_ALIAS, false, false),
            ("93.184.216.34:443", "", true, false),
            ("93.184.216.34:443", "quic.example", true, true),
            ("93.184.216.7:123", "", true, false),
            ("10.2.0.1:53", "", false, true),
            ("10.9.0.1:53", "", false, false),
        ] {
            let is_allowed =
                |transport| policy.decide(transport, to.parse().unwrap(), &[name.into()], &[]).dial.is_some();
            assert_eq!((is_allowed(Transport::Tcp), is_allowed(Transport::Udp)), (tcp, udp), "{to} {name}");
        }
    }

    #[test]
    fn only_a_denial_of_public_addresses_needs_a_name_resolved() {
        for rule in ["0.0.0.0/0:25", "[::/0]:25", "93.184.216.7", "2606:2800::/32"] {
            assert!(public_with(&[], &[rule]).unverifiable_denial(25).is_some(), "{rule}");
        }
        for rule in ["0.0.0.0/0:26", "10.9.0.0/16", "fd00::/8", "bad.example"] {
            assert_eq!(public_with(&[], &[rule]).unverifiable_denial(25), None, "{rule}");
        }
    }

    #[test]
    fn a_proxy_gets_no_name_that_spells_an_address_or_a_neighbour_unless_it_is_listed() {
        let policy = public_with(&["wiki", "db.internal:80"], &["bad.example:80"]);
        let is_allowed = |name| policy.decide_by_name("198.18.0.1:80".parse().unwrap(), name).dial.is_some();
        for name in ["pypi.org", "wiki", "db.internal"] {
            assert!(is_allowed(name), "{name}");
        }
        for name in ["127.0.0.1", "2130706433", "127.0x1", "a.localhost", "mail", "metadata.internal", "bad.example"] {
            assert!(!is_allowed(name), "{name}");
        }
    }
}
