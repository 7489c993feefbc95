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

use super::listen;
use super::packet::Flow;
use super::queue::{Queue, Syn, Verdict};
use super::rules::CAPTURE_PORT;
use crate::outbox::Outbox;
use crate::stream;

/// How long a dialled connection waits for the program's handshake, which never comes if that has given up.
const HANDSHAKE: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Pending {
    /// Held SYNs by packet id, which is also the dial's.
    dials: HashMap<u32, Flow>,
    /// The latest that were approved, so that a second SYN of one is not dialled again.
    approved: VecDeque<Flow>,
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
        let egress = Arc::new(Self { queue: Queue::new()?, pending: Mutex::default(), outbox });
        supervisor.watch("SYN queue", egress.clone().watch_queue());
        for address in [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()] {
            let egress = egress.clone();
            listen::serve(supervisor, SocketAddr::new(address, CAPTURE_PORT), move |socket| {
                egress.hand_over(socket);
                std::future::ready(())
            })?;
        }
        Ok(egress)
    }

    async fn watch_queue(self: Arc<Self>) -> io::Error {
        loop {
            match self.queue.next().await {
                Ok(syn) => self.hold(syn),
                Err(error) => return error,
            }
        }
    }

    /// Asks the keeper about `syn`, unless its fate is known.
    fn hold(&self, syn: Syn) {
        let Pending { dials, approved, .. } = &mut *self.pending.lock();
        match syn.flow {
            // A SYN that is sent again is already being decided.
            Some(flow) if dials.values().any(|held| *held == flow) => self.queue.decide(syn.packet, Verdict::Ignore),
            // The first may have been turned away by a socket in TIME_WAIT: all redirected connections from one
            // source port look alike. If the first got through, connection tracking drops this one.
            Some(flow) if approved.contains(&flow) => self.queue.decide(syn.packet, Verdict::Connect),
            Some(flow) if dials.len() < MAX_PENDING_DIALS => {
                dials.insert(syn.packet, flow);
                self.outbox.notify(Notice::Dial { dial: syn.packet, to: flow.destination });
            }
            _ => self.queue.decide(syn.packet, Verdict::Refuse),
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
        let Some(flow) = pending.dials.remove(&dial) else {
            return Err(Refusal::new(Code::Disconnected, "no such connection is waiting"));
        };
        pending.approved.push_front(flow);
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
