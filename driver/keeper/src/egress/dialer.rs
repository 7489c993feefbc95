//! Dials and resolves for the guest, as far as its policy allows.

use std::net::SocketAddr;
use std::sync::Arc;

use berth_model::{ChannelKind, Close, CloseReason, Policy, Side};
use berth_protocol::{MAX_PENDING_QUERIES, Order, Request};
use tokio::sync::{Semaphore, watch};

use super::connect::{Route, connect};
use super::router::{Destination, Router};
use crate::agent::Agent;
use crate::guest::Guest;
use crate::machine::Machine;
use crate::relay;
use crate::rules::NewChannel;
use crate::shared::OpenChannel;

const MAX_QUERY: usize = 1500;

struct Inner<M> {
    guest: Guest<M>,
    agent: Agent,
    policy: watch::Receiver<Policy>,
    router: Router,
}

pub struct Egress<M> {
    inner: Arc<Inner<M>>,
    queries: Arc<Semaphore>,
}

/// A connection that the policy has let through.
struct Admitted {
    channel: OpenChannel,
    destination: Destination,
    route: Route,
    /// It tells of each change since the verdict.
    policy: watch::Receiver<Policy>,
}

fn denied() -> Close {
    Close::new(CloseReason::Denied, Side::Host)
}

impl<M: Machine> Egress<M> {
    pub fn new(guest: Guest<M>, agent: Agent, policy: watch::Receiver<Policy>, router: Router) -> Self {
        let inner = Arc::new(Inner { guest, agent, policy, router });
        Self { inner, queries: Arc::new(Semaphore::new(MAX_PENDING_QUERIES)) }
    }

    /// Returns once the verdict is in. The connection is then a task of its own.
    pub async fn dial(&self, dial: u32, to: SocketAddr) {
        match self.inner.admit(to) {
            Some(admitted) => _ = tokio::spawn(self.inner.clone().connect(admitted, dial)),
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
    /// Completes when a new policy no longer allows the connection.
    async fn revoked(&self, mut policy: watch::Receiver<Policy>, destination: &Destination) {
        while policy.changed().await.is_ok() {
            if self.router.decide(&policy.borrow(), destination).dial.is_none() {
                return;
            }
        }
        std::future::pending().await
    }

    /// If it is not admitted, the event log has the reason.
    fn admit(&self, to: SocketAddr) -> Option<Admitted> {
        let mut policy = self.policy.clone();
        let destination = self.router.destination(to);
        let verdict = self.router.decide(&policy.borrow_and_update(), &destination);
        let new = NewChannel {
            name: verdict.name,
            rule: Some(verdict.rule),
            ..NewChannel::to(ChannelKind::Egress, &to.to_string())
        };
        let Some(address) = verdict.dial else {
            self.guest.shared.reject_channel(new, denied());
            return None;
        };
        let route = self.router.route(&destination, address);
        Some(Admitted { channel: self.guest.shared.open_channel(new).ok()?, destination, route, policy })
    }

    async fn connect(self: Arc<Self>, admitted: Admitted, dial: u32) {
        // A channel that broke may never have reached the guest, which then still holds the SYN.
        if self.carry(admitted, dial).await.reason != CloseReason::Finished {
            self.agent.order(Order::Reject { dial }).await;
        }
    }

    async fn carry(&self, Admitted { channel, mut destination, route, mut policy }: Admitted, dial: u32) -> Close {
        if self.router.look_up(&mut destination).await {
            let verdict = self.router.decide(&policy.borrow_and_update(), &destination);
            if verdict.dial.is_none() {
                return channel.close(denied().because(verdict.rule));
            }
        }
        let relay = async {
            let request = Request::Egress { dial, to: destination.to };
            match connect(&route).await {
                Ok(socket) => relay::serve_tcp(&self.guest, &channel, socket, request).await,
                Err(error) => channel.close(Close::new(CloseReason::Refused, Side::Host).because(error)),
            }
        };
        tokio::select! {
            biased;
            () = self.revoked(policy, &destination) => channel.close(denied().because("the policy has changed")),
            close = relay => close,
        }
    }

    async fn answer(&self, request: &[u8], datagram: bool) -> Vec<u8> {
        let policy = self.policy.borrow().clone();
        let resolution = self.router.resolve(request, datagram, &policy).await;
        if resolution.denied {
            let rule = policy.forbids_name(&resolution.name);
            let new = NewChannel { name: Some(resolution.name), rule, ..NewChannel::to(ChannelKind::Egress, "dns") };
            self.guest.shared.reject_channel(new, denied());
        }
        resolution.response
    }
}
