//! The guest's resolver, which passes each query to the keeper unread.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use berth_protocol::MAX_PENDING_QUERIES;
use berth_protocol::control::Notice;
use berth_runtime::fd::Fd;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UdpSocket;
use tokio::sync::oneshot;

use crate::Agent;

pub const RESOLVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 11)), 53);

pub fn start(agent: &Arc<Agent>) -> io::Result<()> {
    let socket = std::net::UdpSocket::bind(RESOLVER)?;
    socket.set_nonblocking(true)?;
    agent.supervisor.watch("resolver", datagrams(agent.clone(), Arc::new(UdpSocket::from_std(socket)?)));
    super::listen(agent, RESOLVER, |agent, socket| async move { _ = stream(&agent, socket).await })
}

/// `None` past the limit of pending queries.
fn ask(agent: &Agent, request: Vec<u8>, datagram: bool) -> Option<oneshot::Receiver<Vec<u8>>> {
    let mut pending = agent.network.pending.lock();
    (pending.queries.len() < MAX_PENDING_QUERIES).then(|| {
        let (query, (waiter, response)) = (pending.last_query.wrapping_add(1), oneshot::channel());
        pending.last_query = query;
        pending.queries.insert(query, waiter);
        agent.outbox.notify(Notice::Resolve { query, request, datagram });
        response
    })
}

async fn datagrams(agent: Arc<Agent>, socket: Arc<UdpSocket>) -> io::Error {
    let mut buffer = vec![0; 1500];
    loop {
        let (len, peer) = match socket.recv_from(&mut buffer).await {
            Ok(received) => received,
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => continue,
            Err(error) => return error,
        };
        let (Some(response), socket) = (ask(&agent, buffer[..len].into(), true), socket.clone()) else { continue };
        tokio::spawn(async move {
            socket.send_to(&response.await.ok().filter(|bytes| !bytes.is_empty())?, peer).await.ok()
        });
    }
}

async fn stream(agent: &Agent, mut socket: Fd) -> Option<()> {
    loop {
        let mut request = vec![0; socket.read_u16().await.ok()?.min(1500).into()];
        socket.read_exact(&mut request).await.ok()?;
        let response = ask(agent, request, false)?.await.ok()?;
        socket.write_all(&[&u16::try_from(response.len()).ok()?.to_be_bytes(), &response[..]].concat()).await.ok()?;
    }
}
