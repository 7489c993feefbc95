//! Host ports that lead to ports in the guest.

use std::convert::Infallible;
use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use berth_model::{ChannelKind, Code, Error, GuestPort, Port, Result, Transport};
use berth_protocol::Request;
use berth_runtime::accept;
use berth_runtime::fd::Fd;
use berth_runtime::relay::abort;
use berth_runtime::supervisor::Supervisor;
use berth_runtime::udp::{Endpoint, Flows, MAX_DATAGRAM};
use bytes::Bytes;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::sync::watch;
use tracing::info;

use crate::guest::Guest;
use crate::machine::Machine;
use crate::relay;
use crate::rules::NewChannel;

#[derive(Debug)]
pub struct Listener {
    route: Route,
    socket: Socket,
}

#[derive(Debug)]
enum Socket {
    Tcp(TcpListener),
    Udp(UdpSocket),
}

#[derive(Debug, Clone)]
struct Route {
    /// With port 0, if one was to be picked.
    wanted: SocketAddr,
    host: SocketAddr,
    guest: Arc<AtomicU16>,
    transport: Transport,
}

impl Route {
    fn guest(&self) -> u16 {
        self.guest.load(Ordering::Relaxed)
    }

    fn port(&self) -> Port {
        Port { host: self.host, guest: self.guest(), transport: self.transport }
    }

    /// It can be led to another port of the guest without giving up the host's.
    fn serves(&self, port: &Port) -> bool {
        if self.transport != port.transport {
            false
        } else if port.host.port() == 0 {
            self.wanted == port.host && self.guest() == port.guest
        } else {
            self.host == port.host
        }
    }
}

/// The sandbox's `-p` ports. Each is served until its sender says otherwise.
#[derive(Debug, Default)]
pub struct Published(Vec<(Route, watch::Sender<()>)>);

impl Published {
    /// With the host ports that were picked.
    pub fn list(&self) -> Vec<Port> {
        self.0.iter().map(|(route, _)| route.port()).collect()
    }

    pub fn bind_missing(&self, ports: &[Port]) -> Result<Vec<Listener>> {
        let missing = ports.iter().filter(|port| !self.0.iter().any(|(route, _)| route.serves(port)));
        missing.map(|port| Listener::bind(*port)).collect()
    }

    pub fn serve<M: Machine>(&mut self, listeners: Vec<Listener>, guest: &Guest<M>, supervisor: &Supervisor) {
        for listener in listeners {
            let (close, mut closing) = watch::channel(());
            let name = format!("port {}", listener.route.port().in_guest());
            self.0.push((listener.route.clone(), close));
            let serving = listener.serve(guest.clone());
            supervisor.watch_unless_done(name, async move {
                tokio::select! {
                    error = serving => Err(error),
                    _ = closing.changed() => Ok(()),
                }
            });
        }
    }

    /// Returns once the others no longer listen. Their connections go on.
    pub async fn keep_only(&mut self, ports: &[Port]) {
        for (route, close) in std::mem::take(&mut self.0) {
            if let Some(port) = ports.iter().rev().find(|port| route.serves(port)) {
                route.guest.store(port.guest, Ordering::Relaxed);
                self.0.push((route, close));
            } else {
                close.send_replace(());
                close.closed().await;
            }
        }
    }
}

pub fn new_channel(number: u16, transport: Transport) -> NewChannel {
    NewChannel::to(ChannelKind::Forward, &format!("port {}", GuestPort { number, transport }))
}

impl Listener {
    pub fn bind(wanted: Port) -> Result<Self> {
        Self::try_bind(wanted).map_err(|error| {
            Error::new(Code::CannotListen, format!("cannot listen on {}: {error}; choose another port", wanted.host))
        })
    }

    fn try_bind(wanted: Port) -> io::Result<Self> {
        let socket = match wanted.transport {
            Transport::Tcp => Socket::Tcp(listen_tcp(wanted.host)?),
            Transport::Udp => Socket::Udp(UdpSocket::bind(wanted.host)?),
        };
        let host = match &socket {
            Socket::Tcp(socket) => socket.local_addr()?,
            Socket::Udp(socket) => socket.local_addr()?,
        };
        info!(%host, guest = %wanted.in_guest(), "listening");
        let route =
            Route { wanted: wanted.host, host, guest: Arc::new(wanted.guest.into()), transport: wanted.transport };
        Ok(Self { route, socket })
    }

    pub fn address(&self) -> SocketAddr {
        self.route.host
    }

    /// Returns only if the listener is broken for good.
    pub async fn serve<M: Machine>(self, guest: Guest<M>) -> io::Error {
        let route = &self.route;
        let with_port = |request: fn(u16) -> Request| {
            let port = route.guest();
            (port, request(port))
        };
        let Err(error) = match self.socket {
            Socket::Tcp(socket) => serve_tcp(socket, &guest, |_| Ok(with_port(|port| Request::Connect { port }))).await,
            Socket::Udp(socket) => serve_udp(socket, &guest, || with_port(|port| Request::ConnectUdp { port })).await,
        };
        error
    }
}

fn listen_tcp(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = accept::listen_tcp(address)?;
    prepare_tcp(&socket)?;
    Ok(socket)
}

pub fn prepare_tcp(listener: &impl AsFd) -> nix::Result<()> {
    // Connections inherit this, so that even one which a dying keeper has only just accepted is reset.
    abort(listener);
    setsockopt(listener, sockopt::TcpNoDelay, &true)
}

/// `route` tells a connection's port in the guest, and what asks for that. It fails if the peer has left already.
pub async fn serve_tcp<M: Machine>(
    listener: TcpListener,
    guest: &Guest<M>,
    route: impl Fn(&Fd) -> io::Result<(u16, Request)>,
) -> io::Result<Infallible> {
    let forward = |socket: Fd| {
        let Ok((port, request)) = route(&socket) else { return };
        // Dropping the socket resets it. The event log has the reason.
        let Ok(channel) = guest.shared.open_channel(new_channel(port, Transport::Tcp)) else { return };
        let guest = guest.clone();
        tokio::spawn(async move { relay::serve_tcp(&guest, &channel, socket, request).await });
    };
    Err(accept::serve(&Fd::new(listener)?, forward).await)
}

/// Each sender's flow is a channel. Those end with this.
pub async fn serve_udp<M: Machine>(
    socket: UdpSocket,
    guest: &Guest<M>,
    route: impl Fn() -> (u16, Request),
) -> io::Result<Infallible> {
    socket.set_nonblocking(true)?;
    let socket = Arc::new(tokio::net::UdpSocket::from_std(socket)?);
    let (mut flows, mut buffer) = (Flows::default(), vec![0; MAX_DATAGRAM]);
    loop {
        let (len, peer) = socket.recv_from(&mut buffer).await?;
        let (port, request) = route();
        let Some(inbox) = flows.deliver((peer, port), Bytes::copy_from_slice(&buffer[..len])) else { continue };
        let Ok(channel) = guest.shared.open_channel(new_channel(port, Transport::Udp)) else { continue };
        let (guest, flow) = (guest.clone(), Endpoint::with_inbox(&socket, peer, inbox));
        tokio::spawn(async move { relay::serve_udp(&guest, &channel, flow, request).await });
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_connection_that_is_dropped_as_soon_as_it_is_accepted_is_reset() {
        let listener = listen_tcp("127.0.0.1:0".parse().unwrap()).unwrap();
        let mut client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        drop(listener.accept().unwrap());
        assert_eq!(client.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    }
}
