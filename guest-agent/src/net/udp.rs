//! Datagrams out of the guest.
//!
//! Each is read from a queue and goes no further. The first of a flow is held there until the keeper has decided, so
//! that a denial reaches the program as a closed port. Answers are sent from the address that the program has used.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use berth_protocol::{Capability, Code, MAX_PENDING_DIALS, Notice, Refusal};
use berth_runtime::link::Link;
use berth_runtime::supervisor::Supervisor;
use berth_runtime::udp::{Endpoint, Flows, Inbox, MAX_DATAGRAM};
use bytes::Bytes;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrStorage, bind, setsockopt, socket, sockopt};
use parking_lot::Mutex;
use tokio::net::UdpSocket;

use super::outside::Outside;
use super::packet::{Addresses, Datagram};
use super::queue::{Packet, Queue, Verdict};
use super::rules::UDP_QUEUE;
use crate::outbox::Outbox;
use crate::stream;

pub struct UdpEgress {
    queue: Queue,
    /// New flows by the id of their first packet, which is also the dial's.
    dials: Mutex<HashMap<u32, (Addresses, Inbox)>>,
    outbox: Arc<Outbox>,
    outside: Arc<Outside>,
}

impl UdpEgress {
    pub fn start(supervisor: &Supervisor, outbox: Arc<Outbox>, outside: Arc<Outside>) -> io::Result<Arc<Self>> {
        let queue = Queue::new(UDP_QUEUE, MAX_DATAGRAM)?;
        let egress = Arc::new(Self { queue, dials: Mutex::default(), outbox, outside });
        let sorter = egress.clone();
        supervisor.watch("UDP queue", async move {
            let mut flows = Flows::default();
            sorter.queue.serve(|packet| sorter.sort(&mut flows, packet)).await
        });
        Ok(egress)
    }

    fn sort(&self, flows: &mut Flows<Addresses>, Packet { id, bytes }: Packet<'_>) {
        let Some(Datagram { addresses, payload }) = Datagram::of(bytes) else {
            return self.queue.decide(id, Verdict::Refuse);
        };
        let Some(inbox) = flows.deliver(addresses, Bytes::copy_from_slice(payload)) else {
            return self.queue.decide(id, Verdict::Ignore);
        };
        let mut dials = self.dials.lock();
        if dials.len() >= MAX_PENDING_DIALS || !self.outbox.keeper_has(Capability::Udp) {
            return self.queue.decide(id, Verdict::Refuse);
        }
        dials.insert(id, (addresses, inbox));
        self.outbox.notify(Notice::DialUdp { dial: id, to: addresses.destination });
    }

    /// The keeper has allowed the flow that `dial` asked for.
    pub async fn serve(&self, link: &mut Link, dial: u32) -> Result<(), Refusal> {
        let Some((Addresses { source, destination }, inbox)) = self.dials.lock().remove(&dial) else {
            return Err(Refusal::new(Code::Disconnected, "no such flow is waiting"));
        };
        let socket = self.outside.enter(|| posing_as(destination));
        self.queue.decide(dial, if socket.is_ok() { Verdict::Ignore } else { Verdict::Refuse });
        let socket = Arc::new(socket.map_err(|error| Refusal::new(Code::GuestFailed, error))?);
        stream::join_flow(link, Endpoint::with_inbox(&socket, source, inbox)).await;
        Ok(())
    }

    pub fn reject(&self, dial: u32) {
        if self.dials.lock().remove(&dial).is_some() {
            self.queue.decide(dial, Verdict::Refuse);
        }
    }

    pub fn forget_pending(&self) {
        for (packet, _) in self.dials.lock().drain() {
            self.queue.decide(packet, Verdict::Ignore);
        }
    }
}

/// A socket that sends from `address`, which is not the guest's.
fn posing_as(address: SocketAddr) -> io::Result<UdpSocket> {
    let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let socket = socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)?;
    setsockopt(&socket, sockopt::IpTransparent, &true)?;
    setsockopt(&socket, sockopt::ReuseAddr, &true)?;
    bind(socket.as_raw_fd(), &SockaddrStorage::from(address))?;
    UdpSocket::from_std(socket.into())
}
