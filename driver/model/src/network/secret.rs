//! A value that stays on the host, and is put into the guest's requests to certain hosts.

use std::fmt;

use berth_protocol::HOST_ALIAS;
use serde::{Deserialize, Serialize};

use super::policy::Policy;
use super::rule::{Host, Rule};
use crate::error::{Error, Result};

pub const MAX_SECRETS: usize = 32;
const MAX_VALUE: usize = 8 << 10;
const MIN_RECOGNISABLE: usize = 12;
const HTTPS_PORT: u16 = 443;
const PLACEHOLDER_PREFIX: &str = "berth-";
const MIN_PLACEHOLDER: usize = 32;
pub const MAX_PLACEHOLDER: usize = 256;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret {
    /// Of the variable.
    pub name: String,
    /// Names. One without a port stands for that of HTTPS.
    pub hosts: Vec<Rule>,
    /// What the guest has in the variable.
    pub placeholder: String,
    /// Empty in a spec that was read from the store, which keeps values apart.
    #[serde(default, skip_serializing_if = "SecretValue::is_empty")]
    pub value: SecretValue,
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SecretValue(String);

impl fmt::Debug for SecretValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl SecretValue {
    /// Space around it is no part of it, as in a header.
    pub fn new(name: &str, text: &str) -> Result<Self> {
        let flaw = match text.trim_start_matches('\u{feff}').trim() {
            "" => "is empty; set it",
            value if value.len() > MAX_VALUE => "exceeds the limit of 8 KiB; use a shorter one",
            value if value.contains(char::is_control) => {
                "has a line break or another control character, which no header can"
            }
            value => return Ok(Self(value.into())),
        };
        Err(Error::invalid(format!("the value of the secret {name} {flaw}")))
    }

    /// A short one is not looked for, since any text may have it by chance.
    pub fn is_in(&self, text: &str) -> bool {
        self.0.len() >= MIN_RECOGNISABLE && text.contains(&self.0)
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

fn host(text: &str) -> Option<Rule> {
    let rule: Rule = text.trim().parse().ok()?;
    (rule.transport.is_tcp() && matches!(rule.host, Host::Name(_) | Host::Below(_))).then_some(rule)
}

impl Secret {
    /// `NAME@HOST[:PORT][,HOST…]`, or a bare `NAME` with no hosts. No error quotes it, since it may hold the value.
    pub fn parse(text: &str) -> Result<Self> {
        let (name, hosts) = text.split_once('@').map_or((text, None), |(name, hosts)| (name, Some(hosts)));
        let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            && name.starts_with(|first: char| !first.is_ascii_digit());
        if !is_name {
            return Err(Error::invalid("write a secret as NAME@HOST, and put its value in the variable NAME"));
        }
        let hosts = hosts.into_iter().flat_map(|hosts| hosts.split(',')).map(host).collect::<Option<_>>();
        let hosts = hosts.ok_or_else(|| {
            Error::invalid(format!("each host of the secret {name} must be a name or *.name, with an optional :PORT"))
        })?;
        Ok(Self { name: name.into(), hosts, placeholder: String::new(), value: SecretValue::default() })
    }

    /// `random` has [`MAX_PLACEHOLDER`] letters or digits.
    ///
    /// The placeholder is as long as the value if it can be, so that a response keeps its length when one is masked.
    pub fn with_value(self, value: &str, random: &str) -> Result<Self> {
        let value = SecretValue::new(&self.name, value)?;
        let len = value.0.len().clamp(MIN_PLACEHOLDER, MAX_PLACEHOLDER);
        Ok(Self { placeholder: PLACEHOLDER_PREFIX.chars().chain(random.chars()).take(len).collect(), value, ..self })
    }

    /// A value that was given for one may be used for the other.
    pub fn has_same_use(&self, other: &Self) -> bool {
        self.name == other.name && self.hosts == other.hosts
    }

    pub fn names_host(&self, name: &str) -> bool {
        self.hosts.iter().any(|host| host.covers_name(name))
    }

    pub fn is_for(&self, name: &str, port: u16) -> bool {
        self.hosts.iter().any(|host| host.covers_name(name) && host.port.unwrap_or(HTTPS_PORT) == port)
    }

    /// Whether it has hosts, and `policy` lets the guest reach each.
    pub fn check(&self, policy: &Policy) -> Result {
        let name = &self.name;
        if self.hosts.is_empty() {
            return Err(Error::invalid(format!("the secret {name} needs a host; write {name}@HOST")));
        }
        match self.hosts.iter().find(|host| !is_reachable(host, policy)) {
            Some(host) => Err(Error::invalid(format!(
                "the secret {name} is for {host}, which the sandbox may not reach; allow it with --allow '{host}'"
            ))),
            None => Ok(()),
        }
    }
}

fn is_reachable(host: &Rule, policy: &Policy) -> bool {
    let port = host.port.unwrap_or(HTTPS_PORT);
    // Only a wildcard covers a name with a star in it.
    let name = host.host.to_string();
    let for_port = |rule: &&Rule| rule.transport.is_tcp() && rule.covers_port(port);
    let is_listed = |rules: &[Rule]| rules.iter().filter(for_port).any(|rule| rule.covers_name(&name));
    let network = &policy.network;
    // The name may lead to an address that is allowed as such.
    let has_addresses = network.allow.iter().filter(for_port).any(|rule| matches!(rule.host, Host::Range(_)));
    let by_address = name != HOST_ALIAS && (network.public || (has_addresses && network.may_resolve(&name)));
    !is_listed(&policy.deny) && (is_listed(&network.allow) || by_address)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::network::Network;

    #[test]
    fn each_host_must_be_allowed() {
        let rules = |list: &[&str]| list.iter().map(|rule| rule.parse().unwrap()).collect();
        for (public, allow, deny, is_fine) in [
            (true, &[][..], &[][..], true),
            (true, &[], &["a.test:443"], false),
            (false, &["a.test:443", "*.b.test"], &[], true),
            (false, &["a.test:80", "*.b.test"], &[], false),
            (false, &["udp:a.test", "*.b.test"], &[], false),
            (false, &["a.test", "one.b.test"], &[], false),
            (false, &["10.0.0.0/8"], &[], false),
        ] {
            let policy = Policy { network: Network { public, allow: rules(allow) }, deny: rules(deny) };
            let checked = Secret::parse("KEY@A.test,*.b.test:8443").unwrap().check(&policy);
            assert_eq!(checked.is_ok(), is_fine, "{policy:?}");
        }
        assert!(Secret::parse("KEY@host.berth.internal").unwrap().check(&Network::public().into()).is_err());
    }

    #[test]
    fn no_error_or_debug_output_has_the_value() {
        for text in ["KEY=hunter2@a.test", "KEY@hunter2=", "KEY@10.0.0.1", "KEY@", "@a.test", "KEY@udp:a.test"] {
            assert!(!Secret::parse(text).unwrap_err().to_string().contains("hunter2"), "{text}");
        }
        let with = |value| Secret::parse("KEY@a.test").unwrap().with_value(value, &"0".repeat(MAX_PLACEHOLDER));
        assert_eq!(with("hunter2\r\n").unwrap().value.expose(), "hunter2");
        assert!(!format!("{:?} {}", with("hunter2"), with("hunter2\nX: y").unwrap_err()).contains("hunter2"));
    }
}
