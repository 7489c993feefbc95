//! The netfilter queue in which each outbound SYN waits for the keeper's verdict.

use std::io;
use std::os::fd::AsFd;

use berth_runtime::fd::Fd;
use netlink_bindings::builtin::Nlmsghdr;
use netlink_bindings::nftables::Nfgenmsg;
use netlink_bindings::utils::find_attr;
use nix::sys::socket::{SockProtocol, setsockopt, sockopt};
use tokio::io::AsyncReadExt;
use tracing::warn;
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::netlink::{self, Requests, push_attribute};
use super::packet::Flow;
use super::rules::{self, APPROVED};

/// Enough for the IP and TCP headers.
const COPIED_BYTES: u32 = 128;

/// `struct nfqnl_msg_config_cmd`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct ConfigCommand {
    command: u8,
    padding: u8,
    family: U16,
}

/// `struct nfqnl_msg_config_params`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct ConfigParameters {
    copy_range: U32,
    copy_mode: u8,
}

/// `struct nfqnl_msg_verdict_hdr`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct VerdictHeader {
    verdict: U32,
    packet: U32,
}

#[derive(Debug, Clone, Copy)]
pub struct Syn {
    pub packet: u32,
    /// Absent if the packet makes no sense.
    pub flow: Option<Flow>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Connect,
    Refuse,
    Ignore,
}

pub struct Queue(Fd);

impl Queue {
    pub fn new() -> io::Result<Self> {
        let socket = netlink::open(SockProtocol::NetlinkNetFilter)?;
        setsockopt(&socket, sockopt::RcvBufForce, &(4 << 20))?;
        let bind = ConfigCommand { command: libc::NFQNL_CFG_CMD_BIND as u8, padding: 0, family: U16::ZERO };
        let copy = ConfigParameters { copy_range: COPIED_BYTES.into(), copy_mode: libc::NFQNL_COPY_PACKET as u8 };
        let attributes = [(libc::NFQA_CFG_CMD, bind.as_bytes()), (libc::NFQA_CFG_PARAMS, copy.as_bytes())];
        request(libc::NFQNL_MSG_CONFIG, &attributes).run(&socket)?;
        rules::install(&socket)?;
        Ok(Self(Fd::from_nonblocking(socket)?))
    }

    pub async fn next(&self) -> io::Result<Syn> {
        let mut buffer = [0; 1024];
        loop {
            let len = match self.0.clone().read(&mut buffer).await {
                // Some were dropped, and TCP will send them again.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => continue,
                len => len?,
            };
            if let Some(syn) = parse(&buffer[..len]) {
                return Ok(syn);
            }
        }
    }

    /// A SYN that goes on without the mark meets the rule that resets it.
    pub fn decide(&self, packet: u32, verdict: Verdict) {
        let (action, mark) = match verdict {
            Verdict::Connect => (libc::NF_ACCEPT, APPROVED),
            Verdict::Refuse => (libc::NF_ACCEPT, 0),
            Verdict::Ignore => (libc::NF_DROP, 0),
        };
        let header = VerdictHeader { verdict: (action as u32).into(), packet: packet.into() };
        let attributes = [(libc::NFQA_VERDICT_HDR, header.as_bytes()), (libc::NFQA_MARK, &mark.to_be_bytes())];
        if let Err(error) = request(libc::NFQNL_MSG_VERDICT, &attributes).send(&self.0.as_fd()) {
            warn!(%error, "cannot give the verdict on a connection");
        }
    }
}

/// A message to queue 0.
fn request(kind: i32, attributes: &[(i32, &[u8])]) -> Requests {
    let mut body = Nfgenmsg::new().as_slice().to_vec();
    for (attribute, value) in attributes {
        push_attribute(&mut body, *attribute as u16, value);
    }
    let mut requests = Requests::default();
    requests.push((libc::NFNL_SUBSYS_QUEUE << 8 | kind) as u16, 0, &body);
    requests
}

/// `None` for a message that holds no packet.
fn parse(message: &[u8]) -> Option<Syn> {
    let attributes = message.get(size_of::<Nlmsghdr>() + size_of::<Nfgenmsg>()..)?;
    let (packet, _) = U32::read_from_prefix(find_attr(attributes, libc::NFQA_PACKET_HDR as u16)?).ok()?;
    let flow = find_attr(attributes, libc::NFQA_PAYLOAD as u16).and_then(Flow::of);
    Some(Syn { packet: packet.get(), flow })
}
