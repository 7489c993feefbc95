//! A proxy that the keeper dials through, and what goes past it.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::error::{Error, Result};

/// As in curl, for a URL with no port and no scheme that implies one.
const DEFAULT_PORT: u16 = 1080;
/// SOCKS5 gives the user and the password one byte of length each.
const MAX_LOGIN: usize = 255;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProxyKind {
    Http,
    /// It is given addresses.
    Socks5,
    /// It is given names.
    Socks5h,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Login {
    pub user: String,
    pub password: String,
}

/// Neither `Display` nor `Debug` shows its login.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proxy {
    pub kind: ProxyKind,
    /// `HOST:PORT`.
    pub address: String,
    pub login: Option<Login>,
    /// What is dialled directly, in the form of `NO_PROXY`.
    pub exceptions: String,
}

impl FromStr for Proxy {
    type Err = Error;

    /// No error quotes the text, which may hold a password.
    fn from_str(text: &str) -> Result<Self> {
        let bad = |why: &str| {
            Error::invalid(format!(
                "the proxy {why}; write http://, socks5:// or socks5h://, then [USER:PASSWORD@]HOST:PORT"
            ))
        };
        let whole = if text.contains("://") { text.into() } else { format!("http://{text}") };
        let url = Url::parse(&whole).map_err(|error| bad(&format!("is no URL ({error})")))?;
        let kind = match url.scheme() {
            "http" => ProxyKind::Http,
            "socks5" => ProxyKind::Socks5,
            "socks5h" => ProxyKind::Socks5h,
            _ => return Err(bad("is of a kind that berth cannot use")),
        };
        let host = url.host_str().ok_or_else(|| bad("has no host"))?;
        if !["", "/"].contains(&url.path()) || url.query().is_some() || url.fragment().is_some() {
            return Err(bad("has a path, or a login whose / ? or # is not written with %"));
        }
        // The parser leaves out port 80 of an HTTP URL.
        let port = if whole.trim_end_matches('/').ends_with(":80") { 80 } else { url.port().unwrap_or(DEFAULT_PORT) };
        let decode = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let login = Login { user: decode(url.username()), password: decode(url.password().unwrap_or_default()) };
        let has_login = !login.user.is_empty() || !login.password.is_empty();
        let fits = [&login.user, &login.password].iter().all(|part| (1..=MAX_LOGIN).contains(&part.len()));
        if has_login && kind != ProxyKind::Http && !fits {
            return Err(bad("needs a user and a password of 1 to 255 bytes each"));
        }
        Ok(Self {
            kind,
            address: format!("{host}:{port}"),
            login: has_login.then_some(login),
            exceptions: String::new(),
        })
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = match self.kind {
            ProxyKind::Http => "http",
            ProxyKind::Socks5 => "socks5",
            ProxyKind::Socks5h => "socks5h",
        };
        write!(f, "{scheme}://{}", self.address)
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Proxy {
    /// Whether it is the proxy that looks this name up.
    pub fn resolves(&self, name: &str) -> bool {
        self.kind != ProxyKind::Socks5 && !self.spares_name(name)
    }

    /// Whether an address, which `names` have resolved to, is dialled directly.
    pub fn spares(&self, address: IpAddr, names: &[String]) -> bool {
        let covers = |entry: &str| match entry.parse::<IpNet>() {
            Ok(range) => range.contains(&address),
            Err(_) => entry.parse() == Ok(address),
        };
        self.exceptions.trim() == "*" || self.entries().any(covers) || names.iter().any(|name| self.spares_name(name))
    }

    /// As curl has it, an entry stands for a domain and all below it, and `*` counts only if it is the whole list.
    fn spares_name(&self, name: &str) -> bool {
        let covers = |entry: &str| {
            let domain = entry.trim_matches('.').to_ascii_lowercase();
            name.strip_suffix(&domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        self.exceptions.trim() == "*" || self.entries().any(covers)
    }

    fn entries(&self) -> impl Iterator<Item = &str> {
        self.exceptions.split([',', ' ', '\t']).filter(|entry| !entry.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_read_as_curl_reads_it_and_shown_without_its_login() {
        for (text, shown) in [
            ("HTTP://ann:p%40ss@Proxy.example:3128/", "http://proxy.example:3128"),
            ("proxy.example:80", "http://proxy.example:80"),
            ("http://proxy.example", "http://proxy.example:1080"),
            ("socks5h://[::1]:9050", "socks5h://[::1]:9050"),
        ] {
            assert_eq!(format!("{:?}", text.parse::<Proxy>().unwrap()), shown);
        }
        assert_eq!("ann:p%40ss@proxy:1".parse::<Proxy>().unwrap().login.unwrap().password, "p@ss");
        for text in ["https://ann:hidden@proxy", "http://ann:1/hidden@proxy", "socks5://hidden@proxy", "socks5://", ""]
        {
            assert!(!text.parse::<Proxy>().unwrap_err().to_string().contains("hidden"), "{text}");
        }
    }

    #[test]
    fn exceptions_are_read_as_curl_reads_them() {
        let with = |exceptions: &str| Proxy { exceptions: exceptions.into(), .."proxy:1".parse().unwrap() };
        let proxy = with("Corp.example, .lab.example.,*.star.example 10.0.0.0/8,::1,*");
        for (name, is_direct) in [
            ("corp.example", true),
            ("a.corp.example", true),
            ("lab.example", true),
            ("notcorp.example", false),
            ("a.star.example", false),
        ] {
            assert_eq!(proxy.resolves(name), !is_direct, "{name}");
        }
        for (address, is_direct) in [("10.1.2.3", true), ("::1", true), ("11.0.0.1", false)] {
            assert_eq!(proxy.spares(address.parse().unwrap(), &[]), is_direct, "{address}");
        }
        assert!(!with("*").resolves("any.example") && with("*").spares("11.0.0.1".parse().unwrap(), &[]));
    }
}
