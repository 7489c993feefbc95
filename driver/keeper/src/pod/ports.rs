//! Listens in the pod wherever something listens in the guest.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use berth_model::{Port, Transport};
use berth_protocol::{Listening, Request};
use berth_runtime::fd::Fd;
use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, bind, getpeername, getsockname, listen, setsockopt,
    socket, sockopt,
};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tracing::{debug, warn};

use crate::guest::Guest;
use crate::machine::Machine;
use crate::ports::{prepare_tcp, serve_tcp, serve_udp};

/// Follows what the guest reports, until the control link has ended.
pub async fn publish<M: Machine>(guest: Guest<M>, mut reports: watch::Receiver<Vec<Listening>>) {
    // `None` where the pod has refused the address. That is tried again with each report.
    let mut open = BTreeMap::<Listening, Option<JoinHandle<()>>>::new();
    while reports.changed().await.is_ok() {
        let wanted = reports.borrow_and_update().clone();
        let gone: Vec<_> = open.extract_if(.., |socket, _| !wanted.contains(socket)).collect();
        for task in gone.into_iter().filter_map(|(_, task)| task) {
            task.abort();
            // Its port is free only once it has ended. Its connections go on.
            if task.await.is_err_and(|error| error.is_panic()) {
                warn!("a listener in the pod had failed");
            }
        }
        for socket in wanted {
            let earlier = open.remove(&socket);
            let is_new = earlier.is_none();
            open.insert(socket, earlier.flatten().or_else(|| start(&guest, socket, is_new)));
        }
        let ports = open.iter().filter(|(_, task)| task.is_some()).map(|(socket, _)| port(socket)).collect();
        guest.shared.journal(|journal| journal.status.ports = ports);
    }
}

fn port(socket: &Listening) -> Port {
    let transport = if socket.is_udp { Transport::Udp } else { Transport::Tcp };
    Port { host: socket.address, guest: socket.address.port(), transport }
}

fn start<M: Machine>(guest: &Guest<M>, wanted: Listening, is_new: bool) -> Option<JoinHandle<()>> {
    match open_like(wanted) {
        Ok(socket) => {
            debug!(?wanted, "listening in the pod");
            Some(tokio::spawn(serve(guest.clone(), wanted, socket)))
        }
        Err(error) => {
            if is_new {
                warn!(%error, address = %wanted.address, "the guest listens, but cannot be reached there in its pod");
            }
            None
        }
    }
}

fn open_like(wanted: Listening) -> nix::Result<OwnedFd> {
    let Listening { address, is_udp, is_v6_only } = wanted;
    let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let kind = if is_udp { SockType::Datagram } else { SockType::Stream };
    let socket = match socket(family, kind, SockFlag::SOCK_CLOEXEC, None) {
        // The guest has IPv6 also on a node that has none.
        Err(Errno::EAFNOSUPPORT) if address.is_ipv6() && address.ip().is_unspecified() && !is_v6_only => {
            return open_like(Listening { address: (Ipv4Addr::UNSPECIFIED, address.port()).into(), ..wanted });
        }
        socket => socket?,
    };
    if address.is_ipv6() {
        setsockopt(&socket, sockopt::Ipv6V6Only, &is_v6_only)?;
    }
    setsockopt(&socket, sockopt::ReuseAddr, &!is_udp)?;
    bind(socket.as_raw_fd(), &SockaddrStorage::from(address))?;
    if !is_udp {
        prepare_tcp(&socket)?;
        listen(&socket, Backlog::MAXCONN)?;
    }
    Ok(socket)
}

async fn serve<M: Machine>(guest: Guest<M>, wanted: Listening, socket: OwnedFd) {
    let port = wanted.address.port();
    let Err(error) = if wanted.is_udp {
        serve_udp(UdpSocket::from(socket), &guest, || (port, Request::AcceptUdp { to: wanted.address })).await
    } else {
        serve_tcp(TcpListener::from(socket), &guest, |connection| Ok((port, arrival(connection)?))).await
    };
    warn!(%error, address = %wanted.address, "a listener in the pod has broken");
}

fn arrival(connection: &Fd) -> io::Result<Request> {
    let fd = connection.as_fd().as_raw_fd();
    Ok(Request::Accept { from: plain(getpeername(fd)?)?.ip(), to: plain(getsockname(fd)?)? })
}

/// An IPv4 address as such, though it has come through an IPv6 socket.
fn plain(address: SockaddrStorage) -> io::Result<SocketAddr> {
    match (address.as_sockaddr_in(), address.as_sockaddr_in6()) {
        (Some(v4), _) => Ok((*v4).into()),
        (_, Some(v6)) => Ok(SocketAddr::new(v6.ip().to_canonical(), v6.port())),
        _ => Err(io::ErrorKind::InvalidInput.into()),
    }
}
