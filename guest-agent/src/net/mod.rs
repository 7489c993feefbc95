//! Outbound TCP and DNS, with no network card.

mod dns;
mod egress;
mod interface;
mod listen;
mod netlink;
mod packet;
mod queue;
mod rules;

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use berth_protocol::HOST_ALIAS_ADDRESS;
use berth_runtime::fd::Fd;
use berth_runtime::supervisor::Supervisor;
use tokio::net::TcpStream;
use tracing::warn;

pub use self::dns::RESOLVER;
use self::dns::Resolver;
use self::egress::Egress;
use crate::outbox::Outbox;

const BUFFER: usize = 64 << 10;

pub struct Network {
    pub egress: Arc<Egress>,
    pub resolver: Arc<Resolver>,
}

impl Network {
    pub fn start(supervisor: &Supervisor, outbox: &Arc<Outbox>) -> io::Result<Self> {
        interface::create()?;
        let egress = Egress::start(supervisor, outbox.clone())?;
        Ok(Self { egress, resolver: Resolver::start(supervisor, outbox.clone())? })
    }

    /// The keeper that was asked is gone. Programs ask again by themselves.
    pub fn forget_pending(&self) {
        self.egress.forget_pending();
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
