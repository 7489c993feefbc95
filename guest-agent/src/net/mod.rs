//! Outbound TCP, UDP and DNS, with no network card.
//!
//! `eth0` is one end of a veth pair. The other is in a network namespace of the agent's own, which has all of its rules
//! and listeners. So programs have every port and the whole firewall to themselves, and what their containers send
//! arrives there like the rest.

mod dns;
mod egress;
mod interface;
mod listen;
mod netlink;
mod outside;
mod packet;
mod pod;
mod queue;
mod rules;
mod sockets;
mod udp;

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, OnceLock};

use berth_protocol::HOST_ALIAS_ADDRESS;
use berth_runtime::fd::Fd;
use berth_runtime::supervisor::Supervisor;
use tokio::net::TcpStream;
use tracing::warn;

use self::dns::Resolver;
use self::egress::Egress;
pub use self::interface::RESOLVER;
use self::outside::Outside;
use self::pod::Pod;
use self::udp::UdpEgress;
use crate::outbox::Outbox;

const BUFFER: usize = 64 << 10;

pub struct Network {
    pub egress: Arc<Egress>,
    pub udp: Arc<UdpEgress>,
    pub resolver: Arc<Resolver>,
    outside: Arc<Outside>,
    pod: OnceLock<Pod>,
}

impl Network {
    pub fn start(supervisor: &Supervisor, outbox: &Arc<Outbox>) -> io::Result<Self> {
        let outside = Arc::new(Outside::new()?);
        interface::create(&outside)?;
        outside.enter(|| {
            Ok(Self {
                udp: UdpEgress::start(supervisor, outbox.clone(), outside.clone())?,
                egress: Egress::start(supervisor, outbox.clone())?,
                resolver: Resolver::start(supervisor, outbox.clone())?,
                outside: outside.clone(),
                pod: OnceLock::new(),
            })
        })
    }

    pub fn join_pod(&self, addresses: Vec<IpAddr>, supervisor: &Supervisor, outbox: Arc<Outbox>) -> io::Result<()> {
        let pod = Pod::join(addresses, self.outside.clone(), &self.egress, supervisor, outbox)?;
        self.pod.set(pod).map_err(|_| io::Error::other("the guest is in a pod already"))
    }

    pub fn pod(&self) -> io::Result<&Pod> {
        self.pod.get().ok_or_else(|| io::Error::other("the guest is in no pod"))
    }

    /// The keeper that was asked is gone. Programs ask again by themselves.
    pub fn forget_pending(&self) {
        self.egress.forget_pending();
        self.udp.forget_pending();
        self.resolver.forget_pending();
    }
}

/// Makes `port` on the guest's loopback lead to the same port on the host's, as far as the policy allows.
pub fn lead_to_host(supervisor: &Supervisor, port: u16) -> io::Result<()> {
    listen::serve(supervisor, (Ipv4Addr::LOCALHOST, port).into(), move |socket| async move {
        if let Err(error) = relay_to_host(socket, port).await {
            warn!(port, %error, "a connection to the host's port failed");
        }
    })
}

async fn relay_to_host(mut socket: Fd, port: u16) -> io::Result<()> {
    let mut host = Fd::from_tcp(TcpStream::connect((HOST_ALIAS_ADDRESS, port)).await?)?;
    tokio::io::copy_bidirectional_with_sizes(&mut socket, &mut host, BUFFER, BUFFER).await?;
    Ok(())
}
