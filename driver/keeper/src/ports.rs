//! Host ports that lead to ports in the guest.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use berth_model::{ChannelKind, Code, Error, Port, Result};
use berth_protocol::Request;
use berth_runtime::accept;
use berth_runtime::fd::Fd;
use berth_runtime::relay::abort;
use berth_runtime::supervisor::Supervisor;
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
    socket: TcpListener,
}

#[derive(Debug, Clone)]
struct Route {
    /// With port 0, if one was to be picked.
    wanted: SocketAddr,
    host: SocketAddr,
    guest: Arc<AtomicU16>,
}

impl Route {
    fn guest(&self) -> u16 {
        self.guest.load(Ordering::Relaxed)
    }

    /// It can be led to another port of the guest without giving up the host's.
    fn serves(&self, port: &Port) -> bool {
        if port.host.port() == 0 {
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
        self.0.iter().map(|(route, _)| Port { host: route.host, guest: route.guest() }).collect()
    }

    pub fn bind_missing(&self, ports: &[Port]) -> Result<Vec<Listener>> {
        let missing = ports.iter().filter(|port| !self.0.iter().any(|(route, _)| route.serves(port)));
        missing.map(|port| Listener::bind(*port)).collect()
    }

    pub fn serve<M: Machine>(&mut self, listeners: Vec<Listener>, guest: &Guest<M>, supervisor: &Supervisor) {
        for listener in listeners {
            let (close, mut closing) = watch::channel(());
            let name = format!("port {}", listener.route.guest());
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

pub fn new_channel(guest_port: u16) -> NewChannel {
    NewChannel::to(ChannelKind::Forward, &format!("port {guest_port}"))
}

impl Listener {
    pub fn bind(wanted: Port) -> Result<Self> {
        Self::try_bind(wanted).map_err(|error| {
            Error::new(Code::CannotListen, format!("cannot listen on {}: {error}; choose another port", wanted.host))
        })
    }

    fn try_bind(wanted: Port) -> io::Result<Self> {
        let socket = accept::listen_tcp(wanted.host)?;
        setsockopt(&socket, sockopt::TcpNoDelay, &true)?;
        // Connections inherit this, so that even one which a dying keeper has only just accepted is reset.
        abort(&socket);
        let host = socket.local_addr()?;
        info!(%host, guest = wanted.guest, "listening");
        Ok(Self { route: Route { wanted: wanted.host, host, guest: Arc::new(wanted.guest.into()) }, socket })
    }

    pub fn address(&self) -> SocketAddr {
        self.route.host
    }

    /// Returns only if the listener is broken for good.
    pub async fn serve<M: Machine>(self, guest: Guest<M>) -> io::Error {
        let forward = |socket: Fd| {
            let port = self.route.guest();
            match guest.shared.open_channel(new_channel(port)) {
                Ok(channel) => {
                    let guest = guest.clone();
                    tokio::spawn(
                        async move { relay::serve_tcp(&guest, &channel, socket, Request::Connect { port }).await },
                    );
                }
                // That resets it. The event log has the reason.
                Err(_) => drop(socket),
            }
        };
        match Fd::new(self.socket) {
            Ok(socket) => accept::serve(&socket, forward).await,
            Err(error) => error,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_connection_that_is_dropped_as_soon_as_it_is_accepted_is_reset() {
        let listener = Listener::bind("0:7".parse().unwrap()).unwrap();
        let mut client = std::net::TcpStream::connect(listener.address()).unwrap();
        listener.socket.set_nonblocking(false).unwrap();
        drop(listener.socket.accept().unwrap());
        assert_eq!(client.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    }
}
