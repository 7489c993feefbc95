//! A guest in a pod: it has the pod's addresses, tells the keeper what listens, and takes what arrives there.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use berth_protocol::{Listening, MAX_LISTENING, Notice};
use berth_runtime::fd::Fd;
use berth_runtime::supervisor::Supervisor;
use berth_runtime::udp::Endpoint;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::TcpSocket;
use tracing::warn;

use super::egress::Egress;
use super::outside::Outside;
use super::rules::{ARRIVED, CAPTURE_PORT};
use super::{interface, sockets};
use crate::outbox::Outbox;

pub struct Pod {
    addresses: Vec<IpAddr>,
    outside: Arc<Outside>,
}

impl Pod {
    pub fn join(
        addresses: Vec<IpAddr>,
        outside: Arc<Outside>,
        egress: &Arc<Egress>,
        supervisor: &Supervisor,
        outbox: Arc<Outbox>,
    ) -> io::Result<Self> {
        interface::readdress(&outside, &addresses)?;
        egress.carry_unanswered(supervisor)?;
        supervisor.watch("listeners", report(sockets::Changes::watch()?, outbox));
        Ok(Self { addresses, outside })
    }

    /// A server that trusts its own machine must not take a stranger for that, so the connection has its true source.
    pub async fn connect(&self, from: IpAddr, to: SocketAddr) -> io::Result<Fd> {
        let open = || if to.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
        let is_from_pod = from.is_loopback() || self.addresses.contains(&from);
        let socket = if is_from_pod { open() } else { self.outside.enter(open) }?;
        if is_from_pod {
            setsockopt(&socket, sockopt::Mark, &ARRIVED)?;
        } else {
            setsockopt(&socket, sockopt::IpTransparent, &true)?;
        }
        setsockopt(&socket, sockopt::IpBindAddressNoPort, &true)?;
        socket.bind(SocketAddr::new(from, 0))?;
        Fd::from_tcp(socket.connect(to).await?)
    }

    pub async fn connect_udp(&self, mut to: SocketAddr) -> io::Result<Endpoint> {
        if to.ip().is_unspecified() {
            let of_family = self.addresses.iter().find(|own| own.is_ipv4() == to.is_ipv4());
            to.set_ip(of_family.or(self.addresses.first()).copied().unwrap_or(to.ip()));
        }
        Endpoint::connect(to).await
    }
}

/// Returns only if it can no longer tell.
async fn report(mut changes: sockets::Changes, outbox: Arc<Outbox>) -> io::Error {
    let mut reported = Vec::new();
    loop {
        if let Err(error) = changes.next().await {
            return error;
        }
        match workloads_sockets() {
            Ok(now) if now == reported => {}
            Ok(now) => {
                outbox.notify(Notice::Listening(now.clone()));
                reported = now;
            }
            Err(error) => warn!(%error, "cannot list what listens"),
        }
    }
}

fn workloads_sockets() -> io::Result<Vec<Listening>> {
    let mut all = [sockets::listening(false)?, sockets::listening(true)?].concat();
    all.retain(|socket| socket.is_udp || socket.address.port() != CAPTURE_PORT);
    all.sort_by_key(|socket| (socket.is_udp, *socket));
    all.dedup();
    if all.len() > MAX_LISTENING {
        warn!("only {MAX_LISTENING} of the sockets that listen can be reached from the pod");
        all.truncate(MAX_LISTENING);
    }
    Ok(all)
}
