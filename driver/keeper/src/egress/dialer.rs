//! Dials and resolves for the guest, as far as its policy allows.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use berth_model::{ChannelKind, Close, CloseReason, Network, Side, Verdict};
use berth_protocol::{MAX_PENDING_QUERIES, Order, Request};
use berth_runtime::fd::Fd;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, watch};
use tracing::warn;

use super::names::Names;
use super::{dns, host};
use crate::agent::Agent;
use crate::guest::Guest;
use crate::machine::Machine;
use crate::relay;
use crate::rules::NewChannel;
use crate::shared::OpenChannel;

const DIAL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_QUERY: usize = 1500;

struct Inner<M> {
    guest: Guest<M>,
    agent: Agent,
    network: watch::Receiver<Network>,
    /// Empty for the host's own.
    resolvers: Vec<SocketAddr>,
    names: Names,
}

pub struct Egress<M> {
    inner: Arc<Inner<M>>,
    queries: Arc<Semaphore>,
}

fn denied() -> Close {
    Close::new(CloseReason::Denied, Side::Host)
}

impl<M: Machine> Egress<M> {
    pub fn new(
        guest: Guest<M>,
        agent: Agent,
        network: watch::Receiver<Network>,
        resolvers: Vec<SocketAddr>,
        names: Names,
    ) -> Self {
        let inner = Arc::new(Inner { guest, agent, network, resolvers, names });
        Self { inner, queries: Arc::new(Semaphore::new(MAX_PENDING_QUERIES)) }
    }

    /// Returns once the verdict is in. The connection is then a task of its own.
    pub async fn dial(&self, dial: u32, to: SocketAddr) {
        match self.inner.admit(to) {
            Some((channel, address)) => {
                let mut policy = self.inner.network.clone();
                policy.mark_unchanged();
                tokio::spawn(self.inner.clone().connect(channel, address, dial, to, policy));
            }
            None => self.inner.agent.order(Order::Reject { dial }).await,
        }
    }

    /// A query past the limits gets an empty response, which the agent drops.
    pub async fn resolve(&self, query: u32, request: Vec<u8>, datagram: bool) {
        let inner = self.inner.clone();
        match self.queries.clone().try_acquire_owned() {
            Ok(place) if request.len() <= MAX_QUERY => {
                tokio::spawn(async move {
                    let response = inner.answer(&request, datagram).await;
                    inner.agent.order(Order::Resolved { query, response }).await;
                    drop(place);
                });
            }
            _ => inner.agent.order(Order::Resolved { query, response: Vec::new() }).await,
        }
    }
}

impl<M: Machine> Inner<M> {
    fn decide(&self, to: SocketAddr) -> Verdict {
        let own = host::own_addresses().unwrap_or_else(|error| {
            warn!(%error, %to, "cannot list the host's addresses, so this counts as one of them");
            vec![to.ip().to_canonical()]
        });
        self.network.borrow().decide(to, &self.names.of(to.ip()), &own)
    }

    /// Completes when a new policy no longer allows the connection.
    async fn revoked(&self, mut policy: watch::Receiver<Network>, to: SocketAddr) {
        while policy.changed().await.is_ok() {
            if self.decide(to).dial.is_none() {
                return;
            }
        }
        std::future::pending().await
    }

    /// The channel and the address to dial. If there is none, the event log has the reason.
    fn admit(&self, to: SocketAddr) -> Option<(OpenChannel, SocketAddr)> {
        let verdict = self.decide(to);
        let new = NewChannel {
            name: verdict.name,
            rule: Some(verdict.rule),
            ..NewChannel::to(ChannelKind::Egress, &to.to_string())
        };
        let Some(address) = verdict.dial else {
            self.guest.shared.reject_channel(new, denied());
            return None;
        };
        Some((self.guest.shared.open_channel(new).ok()?, address))
    }

    async fn connect(
        self: Arc<Self>,
        channel: OpenChannel,
        address: SocketAddr,
        dial: u32,
        to: SocketAddr,
        policy: watch::Receiver<Network>,
    ) {
        let carry = async {
            match connect(address).await {
                Ok(socket) => relay::serve_tcp(&self.guest, &channel, socket, Request::Egress { dial, to }).await,
                Err(error) => channel.close(Close::new(CloseReason::Refused, Side::Host).because(error)),
            }
        };
        let close = tokio::select! {
            biased;
            () = self.revoked(policy, to) => channel.close(denied().because("the policy has changed")),
            close = carry => close,
        };
        // A channel that broke may never have reached the guest, which then still holds the SYN.
        if close.reason != CloseReason::Finished {
            self.agent.order(Order::Reject { dial }).await;
        }
    }

    async fn answer(&self, request: &[u8], datagram: bool) -> Vec<u8> {
        let resolvers = if self.resolvers.is_empty() { host::system_resolvers() } else { self.resolvers.clone() };
        let network = self.network.borrow().clone();
        let resolution = dns::resolve(request, datagram, &network, &resolvers).await;
        self.names.remember(&resolution.name, &resolution.addresses);
        if resolution.denied {
            let rule = Some(network.default_rule().into());
            let new = NewChannel { name: Some(resolution.name), rule, ..NewChannel::to(ChannelKind::Egress, "dns") };
            self.guest.shared.reject_channel(new, denied());
        }
        resolution.response
    }
}

async fn connect(address: SocketAddr) -> io::Result<Fd> {
    Fd::from_tcp(tokio::time::timeout(DIAL_TIMEOUT, TcpStream::connect(address)).await??)
}
