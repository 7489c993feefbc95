//! The guest's resolver, which passes each query to the keeper unread.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use berth_protocol::{MAX_PENDING_QUERIES, Notice};
use berth_runtime::fd::Fd;
use berth_runtime::supervisor::Supervisor;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UdpSocket;
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};
use tracing::warn;

use super::interface::RESOLVER;
use super::listen;
use crate::outbox::Outbox;

const MAX_QUERY: u16 = 1500;

/// A datagram that finds no place is dropped, and a stream waits for one.
static PLACES: Semaphore = Semaphore::const_new(MAX_PENDING_QUERIES);

#[derive(Default)]
struct Pending {
    queries: HashMap<u32, oneshot::Sender<Vec<u8>>>,
    last_query: u32,
}

pub struct Resolver {
    pending: Mutex<Pending>,
    outbox: Arc<Outbox>,
}

impl Resolver {
    pub fn start(supervisor: &Supervisor, outbox: Arc<Outbox>) -> io::Result<Arc<Self>> {
        let resolver = Arc::new(Self { pending: Mutex::default(), outbox });
        let socket = std::net::UdpSocket::bind(RESOLVER)?;
        socket.set_nonblocking(true)?;
        supervisor.watch("resolver", resolver.clone().serve_datagrams(Arc::new(UdpSocket::from_std(socket)?)));
        let server = resolver.clone();
        listen::serve(supervisor, RESOLVER, move |socket| server.clone().serve_stream(socket))?;
        Ok(resolver)
    }

    pub fn resolved(&self, query: u32, response: Vec<u8>) {
        if let Some(asker) = self.pending.lock().queries.remove(&query) {
            // An asker that has left needs no answer.
            let _ = asker.send(response);
        }
    }

    pub fn forget_pending(&self) {
        self.pending.lock().queries.clear();
    }

    /// `None` if the keeper has no answer to give.
    async fn ask(&self, _place: SemaphorePermit<'_>, request: Vec<u8>, datagram: bool) -> Option<Vec<u8>> {
        let (asker, response) = oneshot::channel();
        let query = {
            let mut pending = self.pending.lock();
            let query = pending.last_query.wrapping_add(1);
            pending.last_query = query;
            pending.queries.insert(query, asker);
            query
        };
        self.outbox.notify(Notice::Resolve { query, request, datagram });
        response.await.ok().filter(|bytes| !bytes.is_empty())
    }

    async fn serve_datagrams(self: Arc<Self>, socket: Arc<UdpSocket>) -> io::Error {
        let mut buffer = vec![0; MAX_QUERY.into()];
        loop {
            let (len, peer) = match socket.recv_from(&mut buffer).await {
                Ok(received) => received,
                Err(error) if error.kind() == io::ErrorKind::OutOfMemory => continue,
                Err(error) => return error,
            };
            let Ok(place) = PLACES.try_acquire() else { continue };
            let resolver = self.clone();
            let socket = socket.clone();
            let request = buffer[..len].to_vec();
            tokio::spawn(async move {
                let Some(response) = resolver.ask(place, request, true).await else { return };
                if let Err(error) = socket.send_to(&response, peer).await {
                    warn!(%error, "cannot send a DNS response");
                }
            });
        }
    }

    async fn serve_stream(self: Arc<Self>, mut socket: Fd) {
        while self.answer_one(&mut socket).await.is_some() {}
    }

    /// `None` once the program has hung up, or is to be hung up on.
    async fn answer_one(&self, socket: &mut Fd) -> Option<()> {
        let mut request = vec![0; socket.read_u16().await.ok()?.min(MAX_QUERY).into()];
        socket.read_exact(&mut request).await.ok()?;
        let response = self.ask(PLACES.acquire().await.ok()?, request, false).await?;
        let len = u16::try_from(response.len()).ok()?;
        socket.write_all(&[&len.to_be_bytes(), &response[..]].concat()).await.ok()
    }
}
