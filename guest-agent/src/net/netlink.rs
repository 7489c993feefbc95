//! Just enough netlink to make an interface and a rule set, in an image that has no `ip` or `nft`.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};

const HEADER_LEN: usize = 16;
pub const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_APPEND;

pub fn open(protocol: SockProtocol) -> io::Result<OwnedFd> {
    Ok(socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, protocol)?)
}

pub fn attribute(kind: u16, value: impl AsRef<[u8]>) -> Vec<u8> {
    let value = value.as_ref();
    let mut bytes = [&(value.len() as u16 + 4).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, [value.as_bytes(), b"\0"].concat())
}

/// In network byte order, as netfilter has it.
pub fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, value.to_be_bytes())
}

pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, attributes.concat())
}

pub fn message(kind: u16, flags: i32, header: &[u8], attributes: &[Vec<u8>]) -> Vec<u8> {
    let (body, flags) = ([header, &attributes.concat()].concat(), (flags | libc::NLM_F_REQUEST) as u16);
    [&((HEADER_LEN + body.len()) as u32).to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body]
        .concat()
}

/// The kernel handles requests before `send` returns, and answers only those that failed.
pub fn request(socket: &impl AsRawFd, messages: &[Vec<u8>]) -> io::Result<()> {
    send(socket.as_raw_fd(), &messages.concat(), MsgFlags::empty())?;
    let mut answer = [0; HEADER_LEN + 4];
    match recv(socket.as_raw_fd(), &mut answer, MsgFlags::empty()) {
        Err(nix::Error::EAGAIN) => Ok(()),
        Err(error) => Err(error.into()),
        Ok(_) => {
            Err(io::Error::from_raw_os_error(-i32::from_ne_bytes([answer[16], answer[17], answer[18], answer[19]])))
        }
    }
}

/// The attribute `kind` of a netfilter message.
pub fn find(message: &[u8], kind: u16) -> Option<&[u8]> {
    let mut rest = message.get(HEADER_LEN + 4..)?;
    loop {
        let &[a, b, c, d] = rest.first_chunk()?;
        let len = usize::from(u16::from_ne_bytes([a, b]));
        let value = rest.get(4..len)?;
        if u16::from_ne_bytes([c, d]) == kind {
            return Some(value);
        }
        rest = rest.get(len.next_multiple_of(4)..)?;
    }
}
