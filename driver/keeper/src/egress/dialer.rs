//! Dials and resolves for the guest, as far as its policy allows.

use std::net::SocketAddr;
use std::sync::Arc;

use berth_model::{ChannelKind, Close, CloseReason, Policy, Side, Transport};
use berth_protocol::{MAX_PENDING_QUERIES, Order, Request};
use berth_runtime::udp::Endpoint;
use tokio::sync::{Semaphore, watch};

use super::connect::connect;
use super::router::{Destination, Router};
use crate::agent::Agent;
use crate::guest::Guest;
use crate::machine::Machine;
use crate::relay;
use crate::rules::NewChannel;
use crate::secrets::{Interception, Secrets};
use crate::shared::OpenChannel;

const MAX_QUERY: usize = 1500;

struct Inner<M> {
    guest: Guest<M>,
    agent: Agent,
    policy: watch::Receiver<Policy>,
    router: Router,
    secrets: Arc<Secrets>,
}

pub struct Egress<M> {
    inner: Arc<Inner<M>>,
    queries: Arc<Semaphore>,
}

/// A connection that the policy has let through.
struct Admitted {
    channel: OpenChannel,
    destination: Destination,
    /// What the verdict says to dial.
    address: SocketAddr,
    /// It tells of each change since the verdict.
    policy: watch::Receiver<Policy>,
}

fn denied() -> Close {
    Close::new(CloseReason::Denied, Side::Host)
}

fn refused(error: std::io::Error) -> Close {
    Close::new(CloseReason::Refused, Side::Host).because(error)
}

fn rejection(dial: u32, transport: Transport) -> Order {
    match transport {
        Transport::Tcp => Order::Reject { dial },
        Transport::Udp => Order::RejectUdp { dial },
    }
}

impl<M: Machine> Egress<M> {
    pub fn new(
        guest: Guest<M>,
        agent: Agent,
        policy: watch::Receiver<Policy>,
        router: Router,
        secrets: Arc<Secrets>,
    ) -> Self {
        let inner = Arc::new(Inner { guest, agent, policy, router, secrets });
        Self { inner, queries: Arc::new(Semaphore::new(MAX_PENDING_QUERIES)) }
    }

    /// Returns once the verdict is in. The connection is then a task of its own.
    pub async fn dial(&self, dial: u32, to: SocketAddr, transport: Transport) {
        match self.inner.admit(to, transport) {
            Some(admitted) => _ = tokio::spawn(self.inner.clone().connect(admitted, dial)),
            None => self.inner.agent.order(rejection(dial, transport)).await,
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
    fn admit(&self, to: SocketAddr, transport: Transport) -> Option<Admitted> {
        let mut policy = self.policy.clone();
        let destination = self.router.destination(to, transport);
        let verdict = self.router.decide(&policy.borrow_and_update(), &destination);
        let new = NewChannel {
            name: verdict.name,
            rule: Some(verdict.rule),
            ..NewChannel::to(ChannelKind::Egress, &format!("{to}{}", transport.suffix()))
        };
        let Some(address) = verdict.dial else {
            self.guest.shared.reject_channel(new, denied());
            return None;
        };
        Some(Admitted { channel: self.guest.shared.open_channel(new).ok()?, destination, address, policy })
    }

    async fn connect(self: Arc<Self>, admitted: Admitted, dial: u32) {
        let transport = admitted.destination.transport;
        // A channel that broke may never have reached the guest, which then still holds the first packet.
        if self.carry(admitted, dial).await.reason != CloseReason::Finished {
            self.agent.order(rejection(dial, transport)).await;
        }
    }

    async fn carry(&self, Admitted { channel, mut destination, address, mut policy }: Admitted, dial: u32) -> Close {
        if self.router.look_up(&mut destination).await {
            let verdict = self.router.decide(&policy.borrow_and_update(), &destination);
            if verdict.dial.is_none() {
                return channel.close(denied().because(verdict.rule));
            }
        }
        let relay = async {
            match destination.transport {
                Transport::Tcp => {
                    relay::conclude(&self.guest, &channel, self.relay_tcp(&channel, &destination, address, dial)).await
                }
                Transport::Udp => match Endpoint::connect(address).await {
                    Ok(flow) => relay::serve_udp(&self.guest, &channel, flow, Request::EgressUdp { dial }).await,
                    Err(error) => channel.close(refused(error)),
                },
            }
        };
        tokio::select! {
            biased;
            () = self.revoked(policy, &destination) => channel.close(denied().because("the policy has changed")),
            close = relay => close,
        }
    }

    async fn relay_tcp(
        &self,
        channel: &OpenChannel,
        destination: &Destination,
        address: SocketAddr,
        dial: u32,
    ) -> Result<Close, Close> {
        let (guest, to) = (&self.guest, destination.to);
        let socket = connect(&self.router.route(destination, address)).await.map_err(refused)?;
        let mut link = relay::open_tcp(guest, channel, &socket, &Request::Egress { dial, to }).await?;
        if self.secrets.list().is_empty() {
            return Ok(relay::relay_socket(guest, channel, &mut link, socket, None).await);
        }
        let interception =
            Interception { guest, secrets: &self.secrets, channel, to, names: self.router.names_of(destination) };
        // On the heap, so that other connections do not pay for its size.
        Ok(Box::pin(interception.relay(&mut link, socket)).await)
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
