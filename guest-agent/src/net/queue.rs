//! The netfilter queue in which each outbound SYN waits for the keeper's verdict.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};

use berth_runtime::fd::Fd;
use nix::sys::socket::{MsgFlags, SockProtocol, send, setsockopt, sockopt};
use tokio::io::AsyncReadExt;

use super::netlink::{self, attribute, message, number};
use super::rules::{self, APPROVED};

/// One attempt to connect: its ports and first sequence number, and its destination.
pub type Flow = ([u8; 8], SocketAddr);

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

fn to_queue(kind: i32, attributes: &[Vec<u8>]) -> Vec<u8> {
    message((libc::NFNL_SUBSYS_QUEUE << 8 | kind) as u16, 0, &[0; 4], attributes)
}

impl Queue {
    pub fn new() -> io::Result<Self> {
        let socket = netlink::open(SockProtocol::NetlinkNetFilter)?;
        setsockopt(&socket, sockopt::RcvBufForce, &(4 << 20))?;
        let bind = attribute(libc::NFQA_CFG_CMD as u16, [libc::NFQNL_CFG_CMD_BIND as u8, 0, 0, 0]);
        let first_bytes = attribute(libc::NFQA_CFG_PARAMS as u16, [0, 0, 0, 128, libc::NFQNL_COPY_PACKET as u8]);
        netlink::request(&socket, &[to_queue(libc::NFQNL_MSG_CONFIG, &[bind, first_bytes])])?;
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
            let find = |kind: i32| netlink::find(&buffer[..len], kind as u16);
            if let Some(id) = find(libc::NFQA_PACKET_HDR).and_then(<[u8]>::first_chunk) {
                return Ok(Syn { packet: u32::from_be_bytes(*id), flow: find(libc::NFQA_PAYLOAD).and_then(flow) });
            }
        }
    }

    /// A SYN that goes on without the mark meets the rule that resets it.
    pub fn decide(&self, packet: u32, verdict: Verdict) {
        let action = if verdict == Verdict::Ignore { libc::NF_DROP } else { libc::NF_ACCEPT };
        let header = attribute(libc::NFQA_VERDICT_HDR as u16, [action as u32, packet].map(u32::to_be_bytes).concat());
        let mark = number(libc::NFQA_MARK as u16, if verdict == Verdict::Connect { APPROVED } else { 0 });
        let _ =
            send(self.0.as_fd().as_raw_fd(), &to_queue(libc::NFQNL_MSG_VERDICT, &[header, mark]), MsgFlags::empty());
    }
}

fn flow(packet: &[u8]) -> Option<Flow> {
    let (address, header_len) = match packet.first()? {
        first @ 0x40..0x50 => (IpAddr::from(*packet.get(16..)?.first_chunk::<4>()?), usize::from(first & 15) * 4),
        _ => (IpAddr::from(*packet.get(24..)?.first_chunk::<16>()?), 40),
    };
    let start @ [_, _, c, d, ..] = *packet.get(header_len..)?.first_chunk::<8>()?;
    Some((start, SocketAddr::new(address, u16::from_be_bytes([c, d]))))
}
