//! The header of a vsock packet (virtio 1.2, section 5.10.6).

use serde::{Deserialize, Serialize};

pub const HEADER_LEN: usize = 44;
pub const GUEST_CID: u64 = 3;
const HOST_CID: u64 = 2;
const STREAM: u16 = 1;

pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RESET: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const DATA: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;

/// Flags of `SHUTDOWN`: what its sender will do no more.
pub const NO_RECEIVE: u32 = 1;
pub const NO_SEND: u32 = 2;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ports {
    pub host: u32,
    pub guest: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Header {
    pub ports: Ports,
    pub op: u16,
    pub len: u32,
    pub flags: u32,
    /// The size of the sender's receive buffer.
    pub window: u32,
    /// Bytes that the sender has taken out of that buffer so far.
    pub consumed: u32,
}

impl Header {
    pub fn reset(ports: Ports) -> Self {
        Self { ports, op: RESET, ..Self::default() }
    }

    /// Reads a header that travels to the guest or from it. Any but a stream's between those two is `None`.
    pub fn decode(bytes: &[u8; HEADER_LEN], to_guest: bool) -> Option<Self> {
        let field =
            |at: usize, len: usize| bytes[at..at + len].iter().rfold(0, |value, byte| value << 8 | u64::from(*byte));
        let word = |at| field(at, 4) as u32;
        let (source, destination) = ((field(0, 8), word(16)), (field(8, 8), word(20)));
        let ((host_cid, host), (guest_cid, guest)) =
            if to_guest { (source, destination) } else { (destination, source) };
        ((host_cid, guest_cid, field(28, 2) as u16) == (HOST_CID, GUEST_CID, STREAM)).then(|| Self {
            ports: Ports { host, guest },
            len: word(24),
            op: field(30, 2) as u16,
            flags: word(32),
            window: word(36),
            consumed: word(40),
        })
    }

    pub fn encode(&self, to_guest: bool) -> [u8; HEADER_LEN] {
        let (host, guest) = ((HOST_CID as u32, self.ports.host), (GUEST_CID as u32, self.ports.guest));
        let (from, to) = if to_guest { (host, guest) } else { (guest, host) };
        let kind = u32::from(STREAM) | u32::from(self.op) << 16;
        let words = [from.0, 0, to.0, 0, from.1, to.1, self.len, kind, self.flags, self.window, self.consumed];
        std::array::from_fn(|at| words[at / 4].to_le_bytes()[at % 4])
    }
}
