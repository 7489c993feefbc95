//! Reads whom a connection is for from its first bytes.

use rustls::server::{Acceptor, ClientHello};
use serde::{Deserialize, Serialize};

use crate::http::Version;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Greeting {
    Incomplete,
    NotTls,
    /// `name` is in lower case, with no final dot.
    Tls {
        name: Option<String>,
        speaks_http: bool,
    },
}

/// It holds at most the 64 KiB that a `ClientHello` may have.
#[derive(Default)]
pub struct GreetingReader(Acceptor);

impl GreetingReader {
    pub fn read(&mut self, mut piece: &[u8]) -> Greeting {
        while !piece.is_empty() {
            if !matches!(self.0.read_tls(&mut piece), Ok(1..)) {
                return Greeting::NotTls;
            }
            match self.0.accept() {
                Ok(Some(accepted)) => return describe(&accepted.client_hello()),
                Ok(None) => {}
                Err(_) => return Greeting::NotTls,
            }
        }
        Greeting::Incomplete
    }
}

fn describe(hello: &ClientHello<'_>) -> Greeting {
    Greeting::Tls {
        name: hello.server_name().map(|name| name.trim_end_matches('.').to_ascii_lowercase()),
        speaks_http: hello.alpn().is_none() || !offered_versions(hello).is_empty(),
    }
}

/// The names of those that the helper speaks too.
pub(crate) fn offered_versions(hello: &ClientHello<'_>) -> Vec<Vec<u8>> {
    let is_offered = |name: &&[u8]| hello.alpn().into_iter().flatten().any(|offered| offered == *name);
    Version::NAMES.into_iter().filter(is_offered).map(Vec::from).collect()
}
