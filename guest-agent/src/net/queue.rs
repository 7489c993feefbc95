//! A netfilter queue, in which outbound packets wait for a verdict.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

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
use super::rules::APPROVED;

/// What a message has beside its packet.
const MESSAGE_OVERHEAD: usize = 512;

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
pub struct Packet<'a> {
    pub id: u32,
    pub bytes: &'a [u8],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Connect,
    Refuse,
    Ignore,
}

pub struct Queue {
    socket: Fd,
    number: u16,
    copied_bytes: usize,
}

impl Queue {
    /// It tells the first `copied_bytes` of each packet.
    pub fn new(number: u16, copied_bytes: usize) -> io::Result<Self> {
        let socket = netlink::open(SockProtocol::NetlinkNetFilter)?;
        setsockopt(&socket, sockopt::RcvBufForce, &(4 << 20))?;
        let bind = ConfigCommand { command: libc::NFQNL_CFG_CMD_BIND as u8, padding: 0, family: U16::ZERO };
        let copy =
            ConfigParameters { copy_range: (copied_bytes as u32).into(), copy_mode: libc::NFQNL_COPY_PACKET as u8 };
        let attributes = [(libc::NFQA_CFG_CMD, bind.as_bytes()), (libc::NFQA_CFG_PARAMS, copy.as_bytes())];
        request(number, libc::NFQNL_MSG_CONFIG, &attributes).run(&socket)?;
        Ok(Self { socket: Fd::from_nonblocking(socket)?, number, copied_bytes })
    }

    /// Rules that are installed through it last for as long as this queue does.
    pub fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// `take` must see to it that each packet gets a verdict. Returns only if the queue is broken for good.
    pub async fn serve(&self, mut take: impl FnMut(Packet<'_>)) -> io::Error {
        let mut socket = self.socket.clone();
        let mut buffer = Vec::with_capacity(self.copied_bytes + MESSAGE_OVERHEAD);
        loop {
            buffer.clear();
            match socket.read_buf(&mut buffer).await {
                Ok(_) => parse(&buffer).into_iter().for_each(&mut take),
                // Some were dropped, as any network may do.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {}
                Err(error) => return error,
            }
        }
    }

    /// A packet that goes on without the mark meets the rule that rejects it, or on loopback whatever has its port.
    pub fn decide(&self, packet: u32, verdict: Verdict) {
        let (action, mark) = match verdict {
            Verdict::Connect => (libc::NF_ACCEPT, APPROVED),
            Verdict::Refuse => (libc::NF_ACCEPT, 0),
            Verdict::Ignore => (libc::NF_DROP, 0),
        };
        let header = VerdictHeader { verdict: (action as u32).into(), packet: packet.into() };
        let attributes = [(libc::NFQA_VERDICT_HDR, header.as_bytes()), (libc::NFQA_MARK, &mark.to_be_bytes())];
        if let Err(error) = request(self.number, libc::NFQNL_MSG_VERDICT, &attributes).send(&self.socket.as_fd()) {
            warn!(%error, "cannot give the verdict on a packet");
        }
    }
}

fn request(queue: u16, kind: i32, attributes: &[(i32, &[u8])]) -> Requests {
    let mut header = Nfgenmsg::new();
    header.set_res_id(queue);
    let mut body = header.as_slice().to_vec();
    for (attribute, value) in attributes {
        push_attribute(&mut body, *attribute as u16, value);
    }
    let mut requests = Requests::default();
    requests.push((libc::NFNL_SUBSYS_QUEUE << 8 | kind) as u16, 0, &body);
    requests
}

/// `None` for a message that holds no packet.
fn parse(message: &[u8]) -> Option<Packet<'_>> {
    let attributes = message.get(size_of::<Nlmsghdr>() + size_of::<Nfgenmsg>()..)?;
    let (packet, _) = U32::read_from_prefix(find_attr(attributes, libc::NFQA_PACKET_HDR as u16)?).ok()?;
    Some(Packet { id: packet.get(), bytes: find_attr(attributes, libc::NFQA_PAYLOAD as u16).unwrap_or_default() })
}
