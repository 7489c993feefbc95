//! Finds what listens in the guest, and learns when that changes.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};

use berth_protocol::Listening;
use berth_runtime::fd::Fd;
use libc::{AF_INET, AF_INET6, IPPROTO_TCP, IPPROTO_UDP};
use netlink_bindings::builtin::Nlmsghdr;
use netlink_bindings::inet_diag::{Msg, ReqV2};
use netlink_bindings::utils::find_attr;
use nix::sys::socket::{MsgFlags, NetlinkAddr, SockProtocol, bind, recv};
use tokio::io::AsyncReadExt;

use super::netlink::{self, Requests};
use crate::bpf::{Bell, Hook};

// From `linux/sock_diag.h`, `inet_diag.h` and `bpf.h`.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_SKV6ONLY: u16 = 11;
/// The groups that hear of each TCP and UDP socket's end, in both families.
const DESTROY_GROUPS: u32 = 0b1111;
const TCP_LISTEN: u32 = 10;
/// The state of a UDP socket that has no peer.
const TCP_CLOSE: u32 = 7;
const SOCK_OPS_TCP_LISTEN: i32 = 11;
const SOCK_OPS_OPERATION_OFFSET: i16 = 0;
const SOCK_TYPE_OFFSET: i16 = 8;

/// Linux fills no more than this in one answer.
const BUFFER: usize = 32 << 10;

pub fn listening(is_udp: bool) -> io::Result<Vec<Listening>> {
    let socket = netlink::open(SockProtocol::NetlinkSockDiag)?;
    let (protocol, state) = if is_udp { (IPPROTO_UDP, TCP_CLOSE) } else { (IPPROTO_TCP, TCP_LISTEN) };
    let mut found = Vec::new();
    for family in [AF_INET, AF_INET6] {
        let request = ReqV2 { family: family as u8, protocol: protocol as u8, states: 1 << state, ..ReqV2::new() };
        dump(&socket, &request, |body| found.extend(describe(body, is_udp)))?;
    }
    Ok(found)
}

/// The kernel makes each part of the answer while the one before is read, so this never waits.
fn dump(socket: &OwnedFd, request: &ReqV2, mut take: impl FnMut(&[u8])) -> io::Result<()> {
    let mut requests = Requests::default();
    requests.push(SOCK_DIAG_BY_FAMILY, libc::NLM_F_DUMP, request.as_slice());
    requests.send(socket)?;
    let mut buffer = vec![0; BUFFER];
    loop {
        let len = recv(socket.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
        for (kind, body) in messages(&buffer[..len]) {
            match i32::from(kind) {
                libc::NLMSG_DONE => return Ok(()),
                libc::NLMSG_ERROR => return Err(io::Error::other("the kernel does not list its sockets")),
                _ => take(body),
            }
        }
    }
}

fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let header = Nlmsghdr::new_from_slice(bytes.get(..size_of::<Nlmsghdr>())?)?;
        let body = bytes.get(size_of::<Nlmsghdr>()..header.len as usize)?;
        bytes = bytes.get((header.len as usize).next_multiple_of(4)..).unwrap_or_default();
        Some((header.r#type, body))
    })
}

/// `None` for a socket that has a peer.
fn describe(body: &[u8], is_udp: bool) -> Option<Listening> {
    let (message, attributes) = body.split_at_checked(size_of::<Msg>())?;
    let Msg { family, sockid, .. } = Msg::new_from_slice(message)?;
    let address: IpAddr =
        if i32::from(family) == AF_INET { (*sockid.src.first_chunk::<4>()?).into() } else { sockid.src.into() };
    let is_v6_only = find_attr(attributes, INET_DIAG_SKV6ONLY) == Some(&[1]);
    (sockid.dport() == 0).then(|| Listening { address: SocketAddr::new(address, sockid.sport()), is_udp, is_v6_only })
}

/// Linux announces the end of a socket, but only a BPF program sees one begin to listen.
pub struct Changes {
    opened: Bell,
    closed: Fd,
}

impl Changes {
    pub fn watch() -> io::Result<Self> {
        let opened = Bell::new()?;
        opened.ring_at(Hook::TCP_STEP, SOCK_OPS_OPERATION_OFFSET, SOCK_OPS_TCP_LISTEN)?;
        opened.ring_at(Hook::BOUND_IPV4, SOCK_TYPE_OFFSET, libc::SOCK_DGRAM)?;
        opened.ring_at(Hook::BOUND_IPV6, SOCK_TYPE_OFFSET, libc::SOCK_DGRAM)?;
        let closed = netlink::open(SockProtocol::NetlinkSockDiag)?;
        bind(closed.as_raw_fd(), &NetlinkAddr::new(0, DESTROY_GROUPS))?;
        Ok(Self { opened, closed: Fd::from_nonblocking(closed)? })
    }

    /// Completes when something may have begun or ceased to listen.
    pub async fn next(&mut self) -> io::Result<()> {
        tokio::select! {
            rung = self.opened.rung() => rung,
            ended = end_without_peer(&mut self.closed) => ended,
        }
    }
}

async fn end_without_peer(announcements: &mut Fd) -> io::Result<()> {
    let mut buffer = [0; 1024];
    loop {
        match announcements.read(&mut buffer).await {
            Ok(len) if messages(&buffer[..len]).any(|(_, body)| describe(body, false).is_some()) => return Ok(()),
            Ok(_) => {}
            // Some were dropped.
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => return Ok(()),
            Err(error) => return Err(error),
        }
    }
}
