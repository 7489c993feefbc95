//! Outbound TCP and DNS, with no network card.
//!
//! A program's SYN is held while the keeper decides and dials. If it succeeds it opens a channel, and the SYN is
//! redirected to a listener here; if not, the SYN is answered with a reset. So `connect()` tells the truth.

mod dns;
mod netlink;
mod queue;
mod rules;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use berth_protocol::control::Notice;
use berth_protocol::message::Refusal;
use berth_protocol::{HOST_ALIAS_ADDRESS, MAX_PENDING_DIALS};
use berth_runtime::accept;
use berth_runtime::fd::Fd;
use berth_runtime::link::Link;
use berth_runtime::relay::abort;
use nix::sys::socket::{SockaddrIn, SockaddrIn6, getsockopt, setsockopt, sockopt};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::oneshot;

pub use self::dns::RESOLVER;
use self::queue::{Flow, Queue, Verdict};
use crate::{Agent, channels};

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
    queries: HashMap<u32, oneshot::Sender<Vec<u8>>>,
    last_query: u32,
}

pub struct Network {
    queue: Queue,
    pending: Mutex<Pending>,
}

impl Network {
    pub fn new() -> io::Result<Self> {
        rules::make_interface()?;
        Ok(Self { queue: Queue::new()?, pending: Mutex::default() })
    }

    pub fn reject(&self, dial: u32) {
        if self.pending.lock().dials.remove(&dial).is_some() {
            self.queue.decide(dial, Verdict::Refuse);
        }
    }

    pub fn resolved(&self, query: u32, response: Vec<u8>) {
        self.pending.lock().queries.remove(&query).map(|waiter| waiter.send(response));
    }

    /// The keeper that was asked is gone. Programs ask again by themselves.
    pub fn forget_pending(&self) {
        let mut pending = self.pending.lock();
        pending.dials.drain().for_each(|(packet, _)| self.queue.decide(packet, Verdict::Ignore));
        pending.queries.clear();
    }
}

pub fn start(agent: &Arc<Agent>) -> io::Result<()> {
    let holder = agent.clone();
    agent.supervisor.watch("SYN queue", async move { hold(&holder).await });
    for address in [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()] {
        listen(agent, SocketAddr::new(address, rules::CAPTURE_PORT), |agent, socket| async move {
            let Some(to) = original_destination(&socket) else { return };
            let channel = agent.network.pending.lock().dialled.get_mut(&to).and_then(VecDeque::pop_front);
            if let Err(unclaimed) = channel.map_or(Err(socket.clone()), |channel| channel.send(socket)) {
                abort(&unclaimed);
            }
        })?;
    }
    dns::start(agent)
}

fn listen<F>(
    agent: &Arc<Agent>,
    address: SocketAddr,
    serve: impl Fn(Arc<Agent>, Fd) -> F + Send + Sync + 'static,
) -> io::Result<()>
where
    F: Future<Output = ()> + Send + 'static,
{
    let (listener, shared) = (accept::listen_tcp(address).and_then(Fd::new)?, agent.clone());
    setsockopt(&listener, sockopt::TcpNoDelay, &true)?;
    let task = async move { accept::serve(&listener, |socket| _ = tokio::spawn(serve(shared.clone(), socket))).await };
    agent.supervisor.watch(format!("listener on {address}"), task);
    Ok(())
}

fn original_destination(socket: &Fd) -> Option<SocketAddr> {
    let v4 = getsockopt(socket, sockopt::OriginalDst).map(|address| SocketAddr::from(SockaddrIn::from(address)));
    let v6 =
        |_| getsockopt(socket, sockopt::Ip6tOriginalDst).map(|address| SocketAddr::from(SockaddrIn6::from(address)));
    v4.or_else(v6).ok().map(|address| SocketAddr::new(address.ip(), address.port()))
}

async fn hold(agent: &Agent) -> io::Error {
    let network = &agent.network;
    loop {
        let syn = match network.queue.next().await {
            Ok(syn) => syn,
            Err(error) => return error,
        };
        let Pending { dials, approved, .. } = &mut *network.pending.lock();
        match syn.flow {
            // A SYN that is sent again is already being decided.
            Some(flow) if dials.values().any(|held| *held == flow) => network.queue.decide(syn.packet, Verdict::Ignore),
            // The first may have been turned away by a socket in TIME_WAIT: all redirected connections from one
            // source port look alike. If the first got through, connection tracking drops this one.
            Some(flow) if approved.contains(&flow) => network.queue.decide(syn.packet, Verdict::Connect),
            Some(flow) if dials.len() < MAX_PENDING_DIALS => {
                dials.insert(syn.packet, flow);
                agent.outbox.notify(Notice::Dial { dial: syn.packet, to: flow.1 });
            }
            _ => network.queue.decide(syn.packet, Verdict::Refuse),
        }
    }
}

/// The keeper has made the connection that `dial` asked for.
pub async fn egress(agent: &Agent, link: &mut Link, dial: u32, to: SocketAddr) -> Result<(), Refusal> {
    let (network, (channel, program)) = (&agent.network, oneshot::channel());
    {
        let mut pending = network.pending.lock();
        let flow = pending.dials.remove(&dial).ok_or_else(|| Refusal::other("no such connection is waiting"))?;
        pending.approved.push_front(flow);
        pending.approved.truncate(MAX_PENDING_DIALS);
        pending.dialled.entry(to).or_default().push_back(channel);
    }
    network.queue.decide(dial, Verdict::Connect);
    let socket = tokio::time::timeout(HANDSHAKE, program).await;
    network.pending.lock().dialled.retain(|_, channels| {
        channels.retain(|channel| !channel.is_closed());
        !channels.is_empty()
    });
    let socket = socket.ok().and_then(Result::ok).ok_or_else(|| Refusal::other("the program gave up connecting"))?;
    channels::stream(link, socket).await;
    Ok(())
}

/// Makes `port` on the guest's loopback lead to the same port on the host's, as far as the policy allows.
pub fn lead_to_host(agent: &Arc<Agent>, port: u16) -> io::Result<()> {
    listen(agent, (Ipv4Addr::LOCALHOST, port).into(), move |_, mut socket| async move {
        if let Ok(mut host) = TcpStream::connect((HOST_ALIAS_ADDRESS, port)).await.and_then(Fd::from_tcp) {
            let _ = tokio::io::copy_bidirectional_with_sizes(&mut socket, &mut host, 64 << 10, 64 << 10).await;
        }
    })
}
