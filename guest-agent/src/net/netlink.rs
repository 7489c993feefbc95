//! Sends netlink requests, in an image that may have no `ip` or `nft`. `netlink_bindings` encodes what is in them.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use netlink_bindings::builtin::Nlmsghdr;
use netlink_bindings::utils::{align, push_header};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};
use zerocopy::FromBytes;

pub const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_APPEND;

/// The start of `struct nlmsgerr`, after its message's header.
#[derive(FromBytes)]
#[repr(C)]
struct Failure {
    _header: [u8; size_of::<Nlmsghdr>()],
    negative_errno: i32,
}

pub fn open(protocol: SockProtocol) -> io::Result<OwnedFd> {
    Ok(socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, protocol)?)
}

/// Adds an attribute that the bindings have no name for.
pub fn push_attribute(body: &mut Vec<u8>, kind: u16, value: &[u8]) {
    push_header(body, kind, value.len() as u16);
    body.extend_from_slice(value);
    align(body);
}

/// Messages that the kernel is given in one call.
#[derive(Default)]
pub struct Requests(Vec<u8>);

impl Requests {
    /// `body` is the family's own header, and then the attributes.
    pub fn push(&mut self, kind: u16, flags: i32, body: &[u8]) {
        let len = (size_of::<Nlmsghdr>() + body.len()) as u32;
        let header = Nlmsghdr { len, r#type: kind, flags: (flags | libc::NLM_F_REQUEST) as u16, seq: 0, pid: 0 };
        self.0.extend_from_slice(header.as_slice());
        self.0.extend_from_slice(body);
        align(&mut self.0);
    }

    pub fn send(&self, socket: &impl AsRawFd) -> io::Result<()> {
        send(socket.as_raw_fd(), &self.0, MsgFlags::empty())?;
        Ok(())
    }

    /// Sends them on a socket that is told nothing else, and reports the first that failed.
    ///
    /// The kernel handles requests before `send` returns, and answers only those that failed.
    pub fn run(&self, socket: &impl AsRawFd) -> io::Result<()> {
        self.send(socket)?;
        let mut answer = [0; size_of::<Failure>()];
        match recv(socket.as_raw_fd(), &mut answer, MsgFlags::empty()) {
            Err(nix::Error::EAGAIN) => Ok(()),
            Err(error) => Err(error.into()),
            Ok(_) => {
                let failure: Failure = zerocopy::transmute!(answer);
                Err(io::Error::from_raw_os_error(-failure.negative_errno))
            }
        }
    }
}
