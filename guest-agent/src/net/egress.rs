//! Connections out of the guest.
//!
//! A program's SYN is held while the keeper decides and dials. If it succeeds it opens a channel, and the SYN is
//! redirected to a listener here; if not, the SYN is answered with a reset. So `connect()` tells the truth.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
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
use tracing::warn;

use super::interface::{FAR_IPV4, FAR_IPV6};

use super::packet::Syn;
use super::queue::{Packet, Queue, Verdict};
use super::rules::{self, CAPTURE_PORT, SYN_QUEUE};
use super::{listen, sockets};
use crate::outbox::Outbox;
use crate::stream;

/// How long a dialled connection waits for the program's handshake, which never comes if that has given up.
const HANDSHAKE: Duration = Duration::from_secs(10);
/// Enough for those of IP and TCP.
const HEADER_BYTES: usize = 128;

/// A SYN that awaits its verdict.
struct Held {
    syn: Syn,
    queue: Arc<Queue>,
    packet: u32,
}

impl Held {
    fn decide(&self, verdict: Verdict) {
        self.queue.decide(self.packet, verdict);
    }
}

#[derive(Default)]
struct Pending {
    dials: HashMap<u32, Held>,
    last_dial: u32,
    /// The latest that were approved, so that a second SYN of one is not dialled again.
    approved: VecDeque<Syn>,
    /// Dialled channels that await their program. Those to one address are alike, so the order does not matter.
    dialled: HashMap<SocketAddr, VecDeque<oneshot::Sender<Fd>>>,
}

pub struct Egress {
    pending: Mutex<Pending>,
    outbox: Arc<Outbox>,
}

impl Egress {
    pub fn start(supervisor: &Supervisor, outbox: Arc<Outbox>) -> io::Result<Arc<Self>> {
        let queue = Queue::new(SYN_QUEUE, HEADER_BYTES)?;
        rules::install_at_far_end(&queue.socket())?;
        let egress = Arc::new(Self { pending: Mutex::default(), outbox });
        egress.capture(supervisor, "SYN queue", queue, [FAR_IPV4.into(), FAR_IPV6.into()], |_| false)?;
        Ok(egress)
    }

    /// From now on, a connection to the guest's own addresses that nothing answers goes to the keeper too.
    pub fn carry_unanswered(self: &Arc<Self>, supervisor: &Supervisor) -> io::Result<()> {
        let queue = Queue::new(SYN_QUEUE, HEADER_BYTES)?;
        rules::install_for_loopback(&queue.socket())?;
        let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        self.capture(supervisor, "loopback queue", queue, loopback, is_answered)
    }

    /// Approved SYNs are redirected to `addresses`. One to where `stays` says goes on as it is.
    fn capture(
        self: &Arc<Self>,
        supervisor: &Supervisor,
        name: &str,
        queue: Queue,
        addresses: [IpAddr; 2],
        stays: fn(SocketAddr) -> bool,
    ) -> io::Result<()> {
        let (holder, queue) = (self.clone(), Arc::new(queue));
        supervisor.watch(name, async move {
            let sort = |Packet { id, bytes }: Packet<'_>| match Syn::of(bytes) {
                Some(syn) if !stays(syn.addresses.destination) => {
                    holder.hold(Held { syn, queue: queue.clone(), packet: id });
                }
                _ => queue.decide(id, Verdict::Refuse),
            };
            queue.serve(sort).await
        });
        for address in addresses {
            let egress = self.clone();
            listen::serve(supervisor, SocketAddr::new(address, CAPTURE_PORT), move |socket| {
                egress.hand_over(socket);
                std::future::ready(())
            })?;
        }
        Ok(())
    }

    /// Asks the keeper about a SYN, unless its fate is known.
    fn hold(&self, held: Held) {
        let Pending { dials, last_dial, approved, .. } = &mut *self.pending.lock();
        if dials.values().any(|earlier| earlier.syn == held.syn) {
            // A SYN that is sent again is already being decided.
            held.decide(Verdict::Ignore);
        } else if approved.contains(&held.syn) {
            // The first may have been turned away by a socket in TIME_WAIT: all redirected connections from one
            // source port look alike. If the first got through, connection tracking drops this one.
            held.decide(Verdict::Connect);
        } else if dials.len() < MAX_PENDING_DIALS {
            *last_dial = last_dial.wrapping_add(1);
            self.outbox.notify(Notice::Dial { dial: *last_dial, to: held.syn.addresses.destination });
            dials.insert(*last_dial, held);
        } else {
            held.decide(Verdict::Refuse);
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
        let Some(held) = pending.dials.remove(&dial) else {
            return Err(Refusal::new(Code::Disconnected, "no such connection is waiting"));
        };
        pending.approved.push_front(held.syn);
        pending.approved.truncate(MAX_PENDING_DIALS);
        let (channel, program) = oneshot::channel();
        pending.dialled.entry(to).or_default().push_back(channel);
        held.decide(Verdict::Connect);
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
        if let Some(held) = self.pending.lock().dials.remove(&dial) {
            held.decide(Verdict::Refuse);
        }
    }

    pub fn forget_pending(&self) {
        for (_, held) in self.pending.lock().dials.drain() {
            held.decide(Verdict::Ignore);
        }
    }
}

fn is_answered(to: SocketAddr) -> bool {
    match sockets::listening(false) {
        Ok(sockets) => sockets.iter().any(|socket| socket.answers(to)),
        Err(error) => {
            warn!(%error, %to, "cannot list what listens, so this connection stays in the guest");
            true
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
