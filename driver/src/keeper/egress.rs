//! Dials and resolves for the guest, as far as its policy allows.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use berth_protocol::MAX_PENDING_QUERIES;
use berth_protocol::control::Order;
use berth_protocol::message::Request;
use berth_runtime::fd::Fd;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use super::guest::Guest;
use super::{Keeper, streams};
use crate::net::{dns, policy};
use crate::{ChannelInfo, ChannelKind, Close, CloseReason, Side};

const DIAL_PATIENCE: Duration = Duration::from_secs(60);
const REMEMBERED_ANSWERS: usize = 4096;
const MAX_QUERY: usize = 1500;

pub struct Egress {
    /// What the resolvers have said, oldest first.
    answers: Mutex<VecDeque<(IpAddr, String)>>,
    queries: Arc<Semaphore>,
}

impl Default for Egress {
    fn default() -> Self {
        Self { answers: Mutex::default(), queries: Arc::new(Semaphore::new(MAX_PENDING_QUERIES)) }
    }
}

pub async fn dial(keeper: &Arc<Keeper>, guest: &Guest, dial: u32, to: SocketAddr) {
    let names: Vec<_> = keeper
        .egress
        .answers
        .lock()
        .iter()
        .filter(|(address, _)| *address == to.ip())
        .map(|(_, name)| name.clone())
        .collect();
    // If the host's addresses cannot be listed, this may be one of them.
    let own = policy::own_addresses().unwrap_or(vec![to.ip().to_canonical()]);
    let verdict = keeper.spec.options.network.decide(to, &names, &own);
    let describe = |info: &mut ChannelInfo| {
        (info.target, info.name, info.rule) = (Some(to.to_string()), verdict.name, Some(verdict.rule))
    };
    let allowed = match verdict.dial {
        Some(address) => {
            keeper.channels.open(keeper, ChannelKind::Egress, describe).ok().map(|ticket| (address, ticket))
        }
        None => {
            keeper.channels.stillborn(
                keeper,
                ChannelKind::Egress,
                Close::new(CloseReason::Denied, Side::Host),
                describe,
            );
            None
        }
    };
    let Some((address, ticket)) = allowed else { return guest.order(Order::Reject { dial }).await };
    let (keeper, guest) = (keeper.clone(), guest.clone());
    tokio::spawn(async move {
        let connected = tokio::time::timeout(DIAL_PATIENCE, TcpStream::connect(address))
            .await
            .unwrap_or_else(|late| Err(late.into()));
        let close = match connected.and_then(Fd::from_tcp) {
            Ok(socket) => streams::plain(&keeper, ticket, socket, Request::Egress { dial, to }).await,
            Err(error) => ticket.close(Close::new(CloseReason::Refused, Side::Host).because(error)),
        };
        // A channel that broke may never have reached the guest, which then still holds the SYN.
        if close.reason != CloseReason::Finished {
            guest.order(Order::Reject { dial }).await;
        }
    });
}

pub async fn resolve(keeper: &Arc<Keeper>, guest: &Guest, query: u32, request: Vec<u8>, datagram: bool) {
    let Some(place) = keeper.egress.queries.clone().try_acquire_owned().ok().filter(|_| request.len() <= MAX_QUERY)
    else {
        return guest.order(Order::Resolved { query, response: Vec::new() }).await;
    };
    let (keeper, guest) = (keeper.clone(), guest.clone());
    tokio::spawn(async move {
        let (network, chosen) = (&keeper.spec.options.network, &keeper.boot.resolvers);
        let resolvers = if chosen.is_empty() { dns::system_resolvers() } else { chosen.clone() };
        let dns::Resolution { response, name, denied, addresses } =
            dns::resolve(&request, datagram, network, &resolvers).await;
        for address in addresses.into_iter().take(256) {
            let (mut answers, answer) = (keeper.egress.answers.lock(), (address, name.clone()));
            answers.retain(|known| *known != answer);
            (answers.len() == REMEMBERED_ANSWERS).then(|| answers.pop_front());
            answers.push_back(answer);
        }
        if denied {
            let rule = Some(network.default_rule().into());
            let describe =
                |info: &mut ChannelInfo| (info.target, info.name, info.rule) = (Some("dns".into()), Some(name), rule);
            keeper.channels.stillborn(
                &keeper,
                ChannelKind::Egress,
                Close::new(CloseReason::Denied, Side::Host),
                describe,
            );
        }
        guest.order(Order::Resolved { query, response }).await;
        drop(place);
    });
}
