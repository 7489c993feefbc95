//! Which names a guest may look up, and which addresses the keeper dials for it.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use berth_protocol::{HOST_ALIAS, HOST_ALIAS_ADDRESS};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, invalid};

/// IANA's special-purpose ranges, multicast, and Azure's metadata address.
#[rustfmt::skip]
const NOT_PUBLIC: [&str; 20] = [
    "0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "168.63.129.16/32", "169.254.0.0/16", "172.16.0.0/12",
    "192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24", "192.168.0.0/16", "198.18.0.0/15", "198.51.100.0/24",
    "203.0.113.0/24", "224.0.0.0/3", "2001::/23", "2001:db8::/32", "2002::/16", "3ffe::/16", "3fff::/20",
];

#[derive(Debug, Clone, PartialEq, Eq)]
enum Host {
    Name(String),
    /// Every name that ends in this, which begins with a dot.
    Below(String),
    Range(IpNet),
}

/// One `--allow`: a name, a `*.` wildcard, an address or a range, with an optional port.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    host: Host,
    port: Option<u16>,
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let host = |text: &str| {
            let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
            if let Ok(range) =
                bare.parse::<IpNet>().or_else(|_| bare.parse().map(|address: IpAddr| address.to_canonical().into()))
            {
                return Some(Host::Range(range));
            }
            let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
            let labels = name.strip_prefix("*.").unwrap_or(&name);
            let is_label = |label: &str| {
                (1..64).contains(&label.len()) && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
            };
            // A name that ends in a number is a mistyped address.
            let valid = labels.split('.').all(is_label)
                && labels.rsplit('.').next().is_some_and(|last| last.parse::<u64>().is_err());
            valid.then(|| name.strip_prefix('*').map_or(Host::Name(name.clone()), |suffix| Host::Below(suffix.into())))
        };
        let with_port = || {
            let (rest, port) = text.rsplit_once(':')?;
            Some(Self { host: host(rest)?, port: Some(port.parse().ok().filter(|port| *port != 0)?) })
        };
        let rule = host(text).map(|host| Self { host, port: None }).or_else(with_port);
        rule.map_or_else(
            || {
                invalid(format!(
                    "{text:?} is no rule; write a name, *.name, an address or a CIDR range, with an optional :PORT"
                ))
            },
            Ok,
        )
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
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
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
    fn covers_name(&self, name: &str) -> bool {
        match &self.host {
            Host::Name(allowed) => name == allowed,
            Host::Below(suffix) => name.ends_with(suffix),
            Host::Range(_) => false,
        }
    }
}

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
            _ => invalid(format!("{text:?} is no network; choose none or public")),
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

fn is_public(address: IpAddr, own: &[IpAddr]) -> bool {
    match address {
        // NAT64 leads to the IPv4 address at its end.
        IpAddr::V6(v6) if v6.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            is_public(Ipv4Addr::from_bits(v6.to_bits() as u32).into(), own)
        }
        IpAddr::V6(v6) if v6.segments()[0] >> 13 != 1 => false,
        _ => {
            !own.contains(&address)
                && NOT_PUBLIC.iter().all(|range| range.parse::<IpNet>().is_ok_and(|range| !range.contains(&address)))
        }
    }
}

/// A wide range leaves out the host's loopback and the link-local metadata services; one within them opens them.
fn opens(range: IpNet, address: IpAddr) -> bool {
    let guarded = ["0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "::/127", "fe80::/10"].map(str::parse::<IpNet>);
    range.contains(&address)
        && guarded.iter().flatten().all(|guarded| !guarded.contains(&address) || guarded.contains(&range))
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
        let (address, port) = (to.ip().to_canonical(), to.port());
        let mut rules = self.allow.iter().filter(|rule| rule.port.is_none_or(|allowed| allowed == port));
        let public = is_public(address, own);
        let (dial, name, rule) = if address == HOST_ALIAS_ADDRESS {
            // No wildcard or range opens the host's loopback.
            let rule = rules.find(|rule| rule.host == Host::Name(HOST_ALIAS.into()));
            (Ipv4Addr::LOCALHOST.into(), Some(HOST_ALIAS.into()), rule.map(Rule::to_string))
        } else {
            // Whoever controls a name chooses its addresses, so a name opens only public ones.
            let by_name = |rule: &Rule| names.iter().find(|name| public && rule.covers_name(name));
            let rule = rules.find(|rule| {
                matches!(rule.host, Host::Range(range) if opens(range, address)) || by_name(rule).is_some()
            });
            let name = rule.and_then(by_name).or(names.last()).cloned();
            (address, name, rule.map(Rule::to_string).or((self.public && public).then(|| "--net public".into())))
        };
        Verdict {
            dial: rule.is_some().then_some(SocketAddr::new(dial, port)),
            name,
            rule: rule.unwrap_or(self.default_rule().into()),
        }
    }
}

/// The addresses of this host's interfaces, now.
pub fn own_addresses() -> nix::Result<Vec<IpAddr>> {
    let addresses = nix::ifaddrs::getifaddrs()?.filter_map(|interface| interface.address);
    Ok(addresses
        .filter_map(|any| {
            any.as_sockaddr_in().map(|v4| v4.ip().into()).or(any.as_sockaddr_in6().map(|v6| v6.ip().into()))
        })
        .collect())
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
        for text in ["a.org", "*.a.org:1", "1.2.3.0/24:80", "fd00::/8", "[fd00::/8]:80"] {
            assert_eq!(text.parse::<Rule>().unwrap().to_string(), text);
        }
        for text in ["", "*", "a..b", "a.org:0", "a.org:70000", "1.2.3.999", "1.2.3.0/33", "http://a.org", "a b"] {
            assert!(text.parse::<Rule>().is_err(), "{text}");
        }
    }
}
