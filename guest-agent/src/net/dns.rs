//! The guest's resolver, which passes each query to the keeper unread.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use berth_protocol::MAX_PENDING_QUERIES;
use berth_protocol::control::Notice;
use berth_runtime::fd::Fd;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UdpSocket;
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};

use crate::Agent;

pub const RESOLVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 11)), 53);

pub fn start(agent: &Arc<Agent>) -> io::Result<()> {
    let socket = std::net::UdpSocket::bind(RESOLVER)?;
    socket.set_nonblocking(true)?;
    agent.supervisor.watch("resolver", datagrams(agent.clone(), Arc::new(UdpSocket::from_std(socket)?)));
    super::listen(agent, RESOLVER, |agent, socket| async move { _ = stream(&agent, socket).await })
}

/// A datagram that finds no place is dropped, and a stream waits for one.
static PLACES: Semaphore = Semaphore::const_new(MAX_PENDING_QUERIES);

async fn ask(agent: &Agent, _place: SemaphorePermit<'_>, request: Vec<u8>, datagram: bool) -> Option<Vec<u8>> {
    let (waiter, response) = oneshot::channel();
    let query = {
        let mut pending = agent.network.pending.lock();
        let query = pending.last_query.wrapping_add(1);
        pending.last_query = query;
        pending.queries.insert(query, waiter);
        query
    };
    agent.outbox.notify(Notice::Resolve { query, request, datagram });
    response.await.ok().filter(|bytes| !bytes.is_empty())
}

async fn datagrams(agent: Arc<Agent>, socket: Arc<UdpSocket>) -> io::Error {
    let mut buffer = vec![0; 1500];
    loop {
        let (len, peer) = match socket.recv_from(&mut buffer).await {
            Ok(received) => received,
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => continue,
            Err(error) => return error,
        };
        let Ok(place) = PLACES.try_acquire() else { continue };
        let (agent, socket, request) = (agent.clone(), socket.clone(), buffer[..len].into());
        tokio::spawn(async move { socket.send_to(&ask(&agent, place, request, true).await?, peer).await.ok() });
    }
}

async fn stream(agent: &Agent, mut socket: Fd) -> Option<()> {
    loop {
        let mut request = vec![0; socket.read_u16().await.ok()?.min(1500).into()];
        socket.read_exact(&mut request).await.ok()?;
        let response = ask(agent, PLACES.acquire().await.ok()?, request, false).await?;
        socket.write_all(&[&u16::try_from(response.len()).ok()?.to_be_bytes(), &response[..]].concat()).await.ok()?;
    }
}
