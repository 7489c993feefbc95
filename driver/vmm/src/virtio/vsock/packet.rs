//! The header of a vsock packet (virtio 1.2, section 5.10.6).

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes, transmute};

pub const HEADER_LEN: usize = size_of::<WireHeader>();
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

/// `virtio_vsock_hdr`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct WireHeader {
    src_cid: U64,
    dst_cid: U64,
    src_port: U32,
    dst_port: U32,
    len: U32,
    socket_type: U16,
    op: U16,
    flags: U32,
    buf_alloc: U32,
    fwd_cnt: U32,
}

/// A header between the host and the guest, whichever way it travels.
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
        let wire: WireHeader = transmute!(*bytes);
        let source = (wire.src_cid.get(), wire.src_port.get());
        let destination = (wire.dst_cid.get(), wire.dst_port.get());
        let ((host_cid, host), (guest_cid, guest)) =
            if to_guest { (source, destination) } else { (destination, source) };
        if host_cid != HOST_CID || guest_cid != GUEST_CID || wire.socket_type != STREAM {
            return None;
        }
        Some(Self {
            ports: Ports { host, guest },
            op: wire.op.get(),
            len: wire.len.get(),
            flags: wire.flags.get(),
            window: wire.buf_alloc.get(),
            consumed: wire.fwd_cnt.get(),
        })
    }

    pub fn encode(&self, to_guest: bool) -> [u8; HEADER_LEN] {
        let host = (HOST_CID, self.ports.host);
        let guest = (GUEST_CID, self.ports.guest);
        let ((src_cid, src_port), (dst_cid, dst_port)) = if to_guest { (host, guest) } else { (guest, host) };
        transmute!(WireHeader {
            src_cid: src_cid.into(),
            dst_cid: dst_cid.into(),
            src_port: src_port.into(),
            dst_port: dst_port.into(),
            len: self.len.into(),
            socket_type: STREAM.into(),
            op: self.op.into(),
            flags: self.flags.into(),
            buf_alloc: self.window.into(),
            fwd_cnt: self.consumed.into(),
        })
    }
}
