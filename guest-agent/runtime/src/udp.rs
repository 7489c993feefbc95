//! UDP as channels. A flow is all that passes between two addresses, and each frame of its channel is one datagram.

use std::collections::HashMap;
use std::hash::Hash;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Duration;

use berth_protocol::{Close, CloseReason, Frame, FrameError, Side};
use bytes::Bytes;
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tracing::debug;

use crate::link::{FrameReader, FrameWriter, Link};
use crate::relay::End;

pub const MAX_DATAGRAM: usize = 1 << 16;
const MAX_FLOWS: usize = 256;
/// Datagrams that may wait for one flow's channel, and bytes for those of all flows. Past that they are dropped.
const BACKLOG: usize = 64;
const BACKLOG_BYTES: usize = 8 << 20;
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// A datagram, with its share of the backlog.
type Waiting = (Bytes, OwnedSemaphorePermit);

/// The datagrams of one flow.
#[derive(Debug)]
pub struct Inbox {
    datagrams: mpsc::Receiver<Waiting>,
    /// It closes when the flow is displaced, whatever is still waiting.
    place: watch::Receiver<()>,
}

#[derive(Debug)]
struct Flow {
    inbox: mpsc::Sender<Waiting>,
    _place: watch::Sender<()>,
    last_used: u64,
}

/// Sorts datagrams into their flows. Past the limit, a new flow ends the one that was used longest ago.
#[derive(Debug)]
pub struct Flows<K> {
    flows: HashMap<K, Flow>,
    datagrams: u64,
    backlog: Arc<Semaphore>,
}

impl<K> Default for Flows<K> {
    fn default() -> Self {
        Self { flows: HashMap::new(), datagrams: 0, backlog: Arc::new(Semaphore::new(BACKLOG_BYTES)) }
    }
}

impl<K: Hash + Eq + Copy> Flows<K> {
    /// Returns the inbox if the flow is a new one. That lasts until its inbox is dropped.
    pub fn deliver(&mut self, key: K, datagram: Bytes) -> Option<Inbox> {
        let is_known = self.flows.get(&key).is_some_and(|flow| !flow.inbox.is_closed());
        let new = (!is_known).then(|| self.begin(key));
        self.datagrams += 1;
        let flow = self.flows.get_mut(&key)?;
        flow.last_used = self.datagrams;
        let share = self.backlog.clone().try_acquire_many_owned(datagram.len() as u32);
        if !share.is_ok_and(|share| flow.inbox.try_send((datagram, share)).is_ok()) {
            debug!("dropped a datagram");
        }
        new
    }

    fn begin(&mut self, key: K) -> Inbox {
        self.flows.retain(|_, flow| !flow.inbox.is_closed());
        if self.flows.len() >= MAX_FLOWS
            && let Some((&oldest, _)) = self.flows.iter().min_by_key(|(_, flow)| flow.last_used)
        {
            self.flows.remove(&oldest);
        }
        let (inbox, datagrams) = mpsc::channel(BACKLOG);
        let (_place, place) = watch::channel(());
        self.flows.insert(key, Flow { inbox, _place, last_used: 0 });
        Inbox { datagrams, place }
    }
}

/// One end of a flow.
#[derive(Debug)]
pub struct Endpoint {
    socket: Weak<UdpSocket>,
    peer: SocketAddr,
    source: Source,
}

#[derive(Debug)]
enum Source {
    Socket(Arc<UdpSocket>),
    Inbox(Inbox),
}

impl Endpoint {
    /// With a socket of its own, which hears nobody but `peer`.
    pub async fn connect(peer: SocketAddr) -> io::Result<Self> {
        let any: IpAddr = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = Arc::new(UdpSocket::bind((any, 0)).await?);
        socket.connect(peer).await?;
        Ok(Self { socket: Arc::downgrade(&socket), peer, source: Source::Socket(socket) })
    }

    /// It only sends on `socket`, and does not keep that open.
    pub fn with_inbox(socket: &Arc<UdpSocket>, peer: SocketAddr, inbox: Inbox) -> Self {
        Self { socket: Arc::downgrade(socket), peer, source: Source::Inbox(inbox) }
    }

    /// Completes once the flow has lost its place among the [`Flows`].
    pub fn displaced(&self, near: Side) -> impl Future<Output = Close> + use<> {
        let place = match &self.source {
            Source::Inbox(inbox) => Some(inbox.place.clone()),
            Source::Socket(_) => None,
        };
        async move {
            let Some(mut place) = place else { return std::future::pending().await };
            while place.changed().await.is_ok() {}
            displaced(near)
        }
    }

    /// Relays until one side ends the flow, or it has been idle for long, and returns the reason.
    /// `observe` sees every frame with the side that it came from.
    pub async fn relay(mut self, link: &mut Link, end: End, observe: impl Fn(Side, &Frame)) -> Close {
        let (near, _) = end.sides();
        let (socket, peer, used) = (self.socket.clone(), self.peer, Notify::new());
        let observe = |from, frame: &Frame| {
            used.notify_one();
            observe(from, frame);
        };
        let idle = async { while tokio::time::timeout(IDLE_TIMEOUT, used.notified()).await.is_ok() {} };
        let displaced = self.displaced(near);
        let close = tokio::select! {
            biased;
            close = displaced => close,
            Err(close) = inward(&socket, peer, &mut link.reader, end, &observe) => close,
            Err(close) = self.outward(&mut link.writer, end, &observe) => close,
            () = idle => Close::new(CloseReason::Finished, near).because("it was idle"),
        };
        if close.by == near {
            link.writer.send_now(close.clone());
        }
        close
    }

    async fn outward(
        &mut self,
        writer: &mut FrameWriter,
        end: End,
        observe: impl Fn(Side, &Frame),
    ) -> Result<(), Close> {
        let (near, _) = end.sides();
        loop {
            let frame = end.data_frame(self.receive(near).await?);
            observe(near, &frame);
            if let Err(error) = writer.send(frame).await {
                // What the far side sent before tells why, and the other direction reads that.
                debug!(%error, "a flow's channel takes no more");
                return Ok(());
            }
        }
    }

    async fn receive(&mut self, near: Side) -> Result<Bytes, Close> {
        match &mut self.source {
            Source::Socket(socket) => {
                read(socket).await.map_err(|error| Close::new(CloseReason::Refused, near).because(error))
            }
            Source::Inbox(inbox) => {
                inbox.datagrams.recv().await.map(|(datagram, _)| datagram).ok_or_else(|| displaced(near))
            }
        }
    }
}

fn displaced(near: Side) -> Close {
    Close::new(CloseReason::Finished, near).because("newer flows have taken its place, or its port is closed")
}

/// It holds no buffer while it waits.
async fn read(socket: &UdpSocket) -> io::Result<Bytes> {
    loop {
        socket.ready(Interest::READABLE | Interest::ERROR).await?;
        if let Some(error) = socket.take_error()? {
            return Err(error);
        }
        let mut datagram = Vec::with_capacity(MAX_DATAGRAM);
        match socket.try_recv_buf(&mut datagram) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => return result.map(|_| datagram.into()),
        }
    }
}

async fn inward(
    socket: &Weak<UdpSocket>,
    peer: SocketAddr,
    reader: &mut FrameReader,
    end: End,
    observe: impl Fn(Side, &Frame),
) -> Result<(), Close> {
    let (near, far) = end.sides();
    loop {
        let frame = reader.next().await.map_err(|error| error.blame(far))?;
        observe(far, &frame);
        let datagram = end.data(frame)?.ok_or_else(|| Close::violation(far, FrameError::Unexpected))?;
        let socket = socket.upgrade().ok_or_else(|| displaced(near))?;
        socket.send_to(&datagram, peer).await.map_err(|error| Close::new(CloseReason::Refused, near).because(error))?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flow_past_the_limit_ends_the_one_that_was_used_longest_ago() {
        let mut flows = Flows::default();
        let inboxes: Vec<_> = (0..MAX_FLOWS).map(|key| flows.deliver(key, Bytes::new()).unwrap()).collect();
        for _ in 0..2 * BACKLOG {
            assert!(flows.deliver(0, Bytes::new()).is_none());
        }
        assert_eq!(inboxes[0].datagrams.len(), BACKLOG);
        let _newest = flows.deliver(MAX_FLOWS, Bytes::new()).unwrap();
        assert!(inboxes.iter().enumerate().all(|(key, inbox)| inbox.datagrams.is_closed() == (key == 1)));
    }

    #[test]
    fn all_flows_together_hold_only_so_many_bytes() {
        let (mut flows, datagram) = (Flows::default(), Bytes::from(vec![0; MAX_DATAGRAM]));
        let inboxes: Vec<_> = (0..MAX_FLOWS).map(|key| flows.deliver(key, datagram.clone()).unwrap()).collect();
        assert_eq!(inboxes.iter().map(|inbox| inbox.datagrams.len()).sum::<usize>(), BACKLOG_BYTES / MAX_DATAGRAM);
    }
}
