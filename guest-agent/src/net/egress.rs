//! Connections out of the guest.
//!
//! A program's SYN is held while the keeper decides and dials. If it succeeds it opens a channel, and the SYN is
//! redirected to a listener here; if not, the SYN is answered with a reset. So `connect()` tells the truth.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use berth_protocol::{Code, MAX_PENDING_DIALS, Notice, Refusal};
use berth_runtime::fd::Fd;
use berth_runtime::link::Link;
use berth_runtime::relay::abort;
use berth_runtime::supervisor::Supervisor;
use nix::sys::socket::{SockaddrIn, SockaddrIn6, getsockopt, sockopt};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::interface::{FAR_IPV4, FAR_IPV6};
use super::listen;
use super::packet::Syn;
use super::queue::{Packet, Queue, Verdict};
use super::rules::{CAPTURE_PORT, SYN_QUEUE};
use crate::outbox::Outbox;
use crate::stream;

/// How long a dialled connection waits for the program's handshake, which never comes if that has given up.
const HANDSHAKE: Duration = Duration::from_secs(10);
/// Enough for those of IP and TCP.
const HEADER_BYTES: usize = 128;

#[derive(Default)]
struct Pending {
    /// Held SYNs by packet id, which is also the dial's.
    dials: HashMap<u32, Syn>,
    /// The latest that were approved, so that a second SYN of one is not dialled again.
    approved: VecDeque<Syn>,
    /// Dialled channels that await their program. Those to one address are alike, so the order does not matter.
    dialled: HashMap<SocketAddr, VecDeque<oneshot::Sender<Fd>>>,
}

pub struct Egress {
    queue: Queue,
    pending: Mutex<Pending>,
    outbox: Arc<Outbox>,
}

impl Egress {
    pub fn start(supervisor: &Supervisor, outbox: Arc<Outbox>) -> io::Result<Arc<Self>> {
        let queue = Queue::new(SYN_QUEUE, HEADER_BYTES)?;
        queue.install_rules()?;
        let egress = Arc::new(Self { queue, pending: Mutex::default(), outbox });
        let holder = egress.clone();
        supervisor.watch("SYN queue", async move { holder.queue.serve(|packet| holder.hold(packet)).await });
        for address in [IpAddr::from(FAR_IPV4), FAR_IPV6.into()] {
            let egress = egress.clone();
            listen::serve(supervisor, SocketAddr::new(address, CAPTURE_PORT), move |socket| {
                egress.hand_over(socket);
                std::future::ready(())
            })?;
        }
        Ok(egress)
    }

    /// Asks the keeper about a SYN, unless its fate is known.
    fn hold(&self, Packet { id, bytes }: Packet<'_>) {
        let Pending { dials, approved, .. } = &mut *self.pending.lock();
        match Syn::of(bytes) {
            // A SYN that is sent again is already being decided.
            Some(syn) if dials.values().any(|held| *held == syn) => self.queue.decide(id, Verdict::Ignore),
            // The first may have been turned away by a socket in TIME_WAIT: all redirected connections from one
            // source port look alike. If the first got through, connection tracking drops this one.
            Some(syn) if approved.contains(&syn) => self.queue.decide(id, Verdict::Connect),
            Some(syn) if dials.len() < MAX_PENDING_DIALS => {
                dials.insert(id, syn);
                self.outbox.notify(Notice::Dial { dial: id, to: syn.addresses.destination });
            }
            _ => self.queue.decide(id, Verdict::Refuse),
        }
    }

    /// The keeper has made the connection that `dial` asked for.
    pub async fn serve(&self, link: &mut Link, dial: u32, to: SocketAddr) -> Result<(), Refusal> {
        let program = self.approve(dial, to)?;
        let socket = tokio::time::timeout(HANDSHAKE, program).await;
        self.pending.lock().dialled.retain(|_, channels| {
            channels.retain(|channel| !channel.is_closed());
            !channels.is_empty()
        });
        let Ok(Ok(socket)) = socket else {
            return Err(Refusal::new(Code::Disconnected, "the program gave up connecting"));
        };
        stream::join(link, socket).await;
        Ok(())
    }

    /// Lets a held SYN go on. Its connection arrives at the receiver.
    fn approve(&self, dial: u32, to: SocketAddr) -> Result<oneshot::Receiver<Fd>, Refusal> {
        let mut pending = self.pending.lock();
        let Some(syn) = pending.dials.remove(&dial) else {
            return Err(Refusal::new(Code::Disconnected, "no such connection is waiting"));
        };
        pending.approved.push_front(syn);
        pending.approved.truncate(MAX_PENDING_DIALS);
        let (channel, program) = oneshot::channel();
        pending.dialled.entry(to).or_default().push_back(channel);
        self.queue.decide(dial, Verdict::Connect);
        Ok(program)
    }

    /// Gives a redirected connection to a channel that awaits one to its address.
    fn hand_over(&self, socket: Fd) {
        let Some(to) = original_destination(&socket) else { return };
        let channel = self.pending.lock().dialled.get_mut(&to).and_then(VecDeque::pop_front);
        let Some(channel) = channel else { return abort(&socket) };
        if let Err(unclaimed) = channel.send(socket) {
            abort(&unclaimed);
        }
    }

    pub fn reject(&self, dial: u32) {
        if self.pending.lock().dials.remove(&dial).is_some() {
            self.queue.decide(dial, Verdict::Refuse);
        }
    }

    pub fn forget_pending(&self) {
        for (packet, _) in self.pending.lock().dials.drain() {
            self.queue.decide(packet, Verdict::Ignore);
        }
    }
}

fn original_destination(socket: &Fd) -> Option<SocketAddr> {
    let address: SocketAddr = match getsockopt(socket, sockopt::OriginalDst) {
        Ok(address) => SockaddrIn::from(address).into(),
        Err(_) => SockaddrIn6::from(getsockopt(socket, sockopt::Ip6tOriginalDst).ok()?).into(),
    };
    // Without an IPv6 address's scope and flow label.
    Some(SocketAddr::new(address.ip(), address.port()))
}
