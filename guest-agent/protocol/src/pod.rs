//! What keeper and agent say about a container of a Kubernetes pod.
//!
//! Such a sandbox is never saved, so its agent is always of its keeper's build.

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// The most sockets of one guest that are published in its pod.
pub const MAX_LISTENING: usize = 1024;
/// The most that is read back from a copy, which is its end. The kubelet reads as much of a termination message.
pub const MAX_RETURNED: usize = 4096;

/// What the container's processes may do. The agent's helpers are not bound by it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Privileges {
    pub groups: Vec<u32>,
    pub capabilities: CapabilitySets,
    pub no_new_privileges: bool,
    /// Classic BPF programs, with each instruction as it is in memory. They are installed in this order.
    pub seccomp: Vec<Vec<u64>>,
    pub read_only_paths: Vec<String>,
    pub masked_paths: Vec<String>,
}

/// Linux's capabilities, each as the bit of its number.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CapabilitySets {
    pub bounding: u64,
    pub effective: u64,
    pub permitted: u64,
    pub inheritable: u64,
    pub ambient: u64,
}

/// A TCP socket that listens, or a UDP socket that is bound and has no peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Listening {
    pub address: SocketAddr,
    pub is_udp: bool,
    pub is_v6_only: bool,
}

impl Listening {
    /// Whether a TCP connection to `to` arrives here.
    pub fn answers(&self, to: SocketAddr) -> bool {
        let (own, wanted) = (self.address.ip().to_canonical(), to.ip().to_canonical());
        let has_family = own.is_ipv4() == wanted.is_ipv4() || (own.is_ipv6() && !self.is_v6_only);
        !self.is_udp && self.address.port() == to.port() && (own == wanted || (own.is_unspecified() && has_family))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub uid: u32,
    pub gid: u32,
    pub permissions: u32,
}

/// What has become of one path in a copy of a host's file or folder.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyChange {
    /// Empty for the copy itself.
    pub path: String,
    pub now: Copied,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Copied {
    Folder(Access),
    File(Access, Vec<u8>),
    Link(String),
    Gone,
}

impl fmt::Debug for CopyChange {
    /// Leaves out the contents, which may be a credential.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CopyChange").field("path", &self.path).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_answers_its_address_or_its_families() {
        for (own, is_v6_only, to, answers) in [
            ("0.0.0.0:80", false, "127.0.0.2:80", true),
            ("0.0.0.0:80", false, "127.0.0.1:81", false),
            ("0.0.0.0:80", false, "[::1]:80", false),
            ("[::]:80", false, "127.0.0.1:80", true),
            ("[::]:80", true, "127.0.0.1:80", false),
            ("[::]:80", true, "[::1]:80", true),
            ("[::ffff:127.0.0.1]:80", false, "127.0.0.1:80", true),
            ("127.0.0.1:80", false, "10.0.0.1:80", false),
        ] {
            let listening = Listening { address: own.parse().unwrap(), is_udp: false, is_v6_only };
            assert_eq!(listening.answers(to.parse().unwrap()), answers, "{own} {to}");
        }
    }
}
