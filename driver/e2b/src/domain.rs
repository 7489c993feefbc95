//! The domain under which the control API and the sandboxes' ports have their hosts.

use std::fmt;

use anyhow::{Result, anyhow};
use berth_client::text;

/// Browsers, curl and most resolvers take every name under `localhost` for this machine.
const DEFAULT: &str = "berth.localhost";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Domain {
    pub name: String,
    port: Option<u16>,
}

/// One port of one sandbox.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GuestAddress {
    pub id: String,
    pub port: u16,
}

impl Domain {
    pub fn new(chosen: Option<&str>, own_port: u16) -> Result<Self> {
        let Some(chosen) = chosen else { return Ok(Self { name: DEFAULT.into(), port: Some(own_port) }) };
        let wrong = || anyhow!("--e2b-domain {chosen:?} is no domain; write one such as berth.test or berth.test:3000");
        let (name, port) = match chosen.split_once(':') {
            Some((name, port)) => (name, Some(port.parse().map_err(|_| wrong())?)),
            None => (chosen, None),
        };
        let name = text::host_name(name).map_err(|_| wrong())?.trim_end_matches('.').to_ascii_lowercase();
        // No client accepts a certificate for all the names under a single label, or under an address.
        if !name.contains('.') || name.parse::<std::net::IpAddr>().is_ok() {
            return Err(wrong());
        }
        Ok(Self { name, port })
    }

    /// What `host` has before this domain. It may end in a port.
    pub fn label(&self, host: &str) -> Option<String> {
        let name = host.split(':').next()?.to_ascii_lowercase();
        Some(name.strip_suffix(&self.name)?.strip_suffix('.')?.into())
    }

    pub fn guest_address(&self, host: &str) -> Option<GuestAddress> {
        let label = self.label(host)?;
        let (port, id) = label.split_once('-')?;
        Some(GuestAddress { id: id.into(), port: port.parse().ok()? })
    }
}

impl fmt::Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) => write!(f, "{}:{port}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_under_the_domain_names_a_guest() {
        let domain = Domain::new(Some("Berth.Test:3000"), 1).unwrap();
        assert_eq!(domain.to_string(), "berth.test:3000");
        assert_eq!(domain.guest_address("80-I1.berth.test:443"), Some(GuestAddress { id: "i1".into(), port: 80 }));
        for other in ["api.berth.test", "80-i1.xberth.test", "80-i1.berth.test.example", "99999-i1.berth.test"] {
            assert_eq!(domain.guest_address(other), None, "{other}");
        }
    }

    #[test]
    fn a_domain_that_no_certificate_can_cover_is_refused() {
        for text in ["localhost", "127.0.0.1", "../a.b", "a.b:x", "https://a.b", ""] {
            assert!(Domain::new(Some(text), 1).is_err(), "{text}");
        }
    }
}
