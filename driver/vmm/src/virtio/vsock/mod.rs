//! virtio-vsock. Each connection is one Unix socket that the keeper hands over.
//!
//! The host opens connections. The guest may open just one, to the agent's port; any other is reset.

mod connection;
pub mod packet;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use serde::{Deserialize, Serialize};
use tracing::warn;
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use virtio_queue::{Error, Queue, QueueOwnedT, QueueT};

use self::connection::Connection;
use self::packet::{DATA, GUEST_CID, HEADER_LEN, Header, Ports, REQUEST, RESET, RESPONSE};
use super::chain::{self, Spans};
use super::device::{Device, Identity, Memory, Turn};
use crate::control::Counters;

/// Host ports start here, and event tokens below it are not connections.
const FIRST_PORT: u32 = 1 << 16;
const WAKE: u64 = 0;
const ATTENTION: u64 = 1;
/// Resets that may await room in the guest. More are dropped.
const MAX_RESETS: usize = 16 << 10;
/// Packets handled in each direction before the sockets and the keeper are heard again.
const BATCH: usize = 128;
const MAX_PAYLOAD: usize = 64 << 10;
/// A little less than Linux has room for in each of its buffers.
const LINUX_PAYLOAD: usize = 3584;

/// What a snapshot keeps. No connection survives one.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct VsockState {
    next_port: u32,
    known_to_guest: Vec<Ports>,
}

#[derive(Debug)]
pub struct Vsock {
    epoll: Epoll,
    connections: HashMap<Ports, Connection>,
    /// Connections with something for the guest, served in turn.
    waiting: VecDeque<Ports>,
    resets: VecDeque<Ports>,
    next_port: u32,
    agent_port: u32,
    agent: Option<UnixStream>,
    /// Transmit descriptors given back since the last interrupt.
    unannounced: usize,
    counters: Counters,
}

impl AsFd for Vsock {
    /// Readable when [`Vsock::wait`] would not block.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}

impl Device for Vsock {
    fn identity(&self) -> Identity {
        Identity { kind: VIRTIO_ID_VSOCK, queues: 3, config: GUEST_CID.to_le_bytes().into(), ..Identity::default() }
    }

    /// The third queue is for events, of which there are none.
    fn serve(&mut self, memory: &Memory, queues: &mut [Queue]) -> Result<Turn, crate::error::Error> {
        let [rx, tx, ..] = queues else { return Ok(Turn::default()) };
        Ok(self.turn(memory, rx, tx)?)
    }
}

impl Vsock {
    pub fn new(agent_port: u32, agent: UnixStream) -> io::Result<Self> {
        Ok(Self {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            connections: HashMap::new(),
            waiting: VecDeque::new(),
            resets: VecDeque::new(),
            next_port: FIRST_PORT,
            agent_port,
            agent: Some(agent),
            unannounced: 0,
            counters: Counters::default(),
        })
    }

    pub fn counters(&self) -> Counters {
        Counters { vsock_connections: self.connections.len() as u64, ..self.counters }
    }

    pub fn save(&self) -> VsockState {
        let known = self.connections.iter().filter(|(_, connection)| connection.is_known_to_guest());
        let mut known_to_guest: Vec<_> = known.map(|(ports, _)| *ports).chain(self.resets.iter().copied()).collect();
        // The agent reconnects when its control link ends, and should find the rest ended by then.
        known_to_guest.sort_by_key(|ports| ports.host == self.agent_port);
        VsockState { next_port: self.next_port, known_to_guest }
    }

    /// Resets each old connection by an ordinary packet, which unlike a transport reset needs no acknowledgement.
    pub fn restore(&mut self, state: &VsockState) {
        self.next_port = state.next_port;
        self.resets = state.known_to_guest.iter().copied().collect();
    }

    /// Makes `source` end a [`Vsock::wait`]: a kick by each of its writes, anything else while it is readable.
    pub fn wake_on(&self, source: impl AsFd, is_kick: bool) -> io::Result<()> {
        let (edge, token) = if is_kick { (EpollFlags::EPOLLET, WAKE) } else { (EpollFlags::empty(), ATTENTION) };
        Ok(self.epoll.add(source, EpollEvent::new(EpollFlags::EPOLLIN | edge, token))?)
    }

    /// Connects the socket that came with a command. The keeper sees a socket that did not arrive as closed.
    pub fn connect_passed(&mut self, guest: u32, mut files: Vec<OwnedFd>) {
        match files.pop() {
            Some(socket) => self.connect(guest, socket.into()),
            None => warn!("dropped a connection, for want of a descriptor"),
        }
    }

    pub fn connect(&mut self, guest: u32, socket: UnixStream) {
        loop {
            let ports = Ports { host: self.next_port, guest };
            self.next_port = self.next_port.checked_add(1).filter(|port| *port < u32::MAX).unwrap_or(FIRST_PORT);
            if !self.connections.contains_key(&ports) {
                return self.add(ports, Connection::new(socket, ports, REQUEST));
            }
        }
    }

    fn add(&mut self, ports: Ports, connection: Connection) {
        let watched = fcntl(&connection.socket, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))
            .and_then(|_| self.epoll.add(&connection.socket, interest(ports, EpollFlags::empty())));
        if let Err(error) = watched {
            return warn!(%error, "dropped a connection that cannot be watched");
        }
        self.connections.insert(ports, connection);
        self.review(ports);
    }

    /// Takes in what the sockets have to say. Tells whether a source other than a kick needs attention.
    pub fn wait(&mut self, block: bool) -> io::Result<bool> {
        let mut events = [EpollEvent::empty(); 64];
        self.counters.vsock_syscalls += 1;
        let count = match self.epoll.wait(&mut events, if block { EpollTimeout::NONE } else { EpollTimeout::ZERO }) {
            Err(nix::Error::EINTR) => 0,
            count => count?,
        };
        for event in &events[..count] {
            let ports = Ports { host: (event.data() >> 32) as u32, guest: event.data() as u32 };
            if let Some(connection) = self.connections.get_mut(&ports) {
                let has = |flags| event.events().intersects(flags);
                connection.wake(has(EpollFlags::EPOLLIN), has(EpollFlags::EPOLLRDHUP), has(EpollFlags::EPOLLHUP));
                self.review(ports);
            }
        }
        Ok(events[..count].iter().any(|event| event.data() == ATTENTION))
    }

    /// Moves packets both ways.
    pub fn turn(&mut self, memory: &Memory, rx: &mut Queue, tx: &mut Queue) -> Result<Turn, Error> {
        let more_from_guest = self.transmit(memory, tx)?;
        let before = self.counters.vsock_packets_in;
        let more_to_guest = self.deliver(memory, rx)?;
        let delivered = self.counters.vsock_packets_in != before;
        let mut interrupt = delivered && rx.needs_notification(memory)?;
        // The guest only frees what it gets back on this queue, so that can wait for the next packet to it. It cannot
        // wait longer: that packet may bring credit, and Linux wakes no writer whose old packets are not yet freed.
        if delivered || self.unannounced >= usize::from(tx.size() / 4) {
            interrupt |= tx.needs_notification(memory)?;
            self.unannounced = 0;
        }
        self.counters.vsock_interrupts += u64::from(interrupt);
        Ok(Turn { interrupt, more: more_from_guest || more_to_guest, stalled: false })
    }

    fn transmit(&mut self, memory: &Memory, tx: &mut Queue) -> Result<bool, Error> {
        for _ in 0..BATCH {
            let Some(mut chain) = chain::pop_or_arm(tx, memory)? else { return Ok(false) };
            if let Some(header) = chain.readable.take_value().and_then(|bytes| Header::decode(&bytes, false)) {
                self.route(&header, chain.readable);
            }
            tx.add_used(memory, chain.head, 0)?;
            self.unannounced += chain.descriptors;
            self.counters.vsock_packets_out += 1;
        }
        Ok(true)
    }

    fn route(&mut self, header: &Header, payload: Spans<'_>) {
        let ports = header.ports;
        let reset = if let Some(connection) = self.connections.get_mut(&ports) {
            self.counters.vsock_syscalls += u64::from(header.op == DATA);
            connection.receive(header, payload)
        } else if let Some(socket) = self.agent.take_if(|_| header.op == REQUEST && ports.host == self.agent_port) {
            let mut connection = Connection::new(socket, ports, RESPONSE);
            connection.note_credit(header);
            self.add(ports, connection);
            false
        } else {
            header.op != RESET
        };
        if reset && self.resets.len() < MAX_RESETS {
            self.resets.push_back(ports);
        }
        self.review(ports);
    }

    /// Drops a connection that is over, and lines one up that has something for the guest.
    fn review(&mut self, ports: Ports) {
        let Some(connection) = self.connections.get_mut(&ports) else { return };
        // Watching for room from the start would wake this thread each time that the keeper reads.
        if connection.needs_room() && !connection.watches_room {
            let mut event = interest(ports, EpollFlags::EPOLLOUT);
            connection.watches_room = self.epoll.modify(&connection.socket, &mut event).is_ok();
        }
        if connection.is_finished() {
            self.connections.remove(&ports);
        } else if !connection.queued && (connection.due().is_some() || connection.allowance().is_some()) {
            connection.queued = true;
            self.waiting.push_back(ports);
        }
    }

    fn deliver(&mut self, memory: &Memory, rx: &mut Queue) -> Result<bool, Error> {
        let mut budget = BATCH;
        while budget > 0 && !(self.resets.is_empty() && self.waiting.is_empty()) {
            let Some(first) = chain::pop_or_arm(rx, memory)? else { return Ok(false) };
            let mut buffers = vec![Buffer::new(first)?];
            let headers = match self.resets.pop_front() {
                Some(ports) => vec![Header::reset(ports)],
                None => self.serve_next(memory, rx, &mut buffers)?,
            };
            buffers.iter().skip(headers.len()).for_each(|_| rx.go_to_previous_position());
            for (header, buffer) in headers.iter().zip(&buffers) {
                buffer.header.fill(&header.encode(true));
                rx.add_used(memory, buffer.head, HEADER_LEN as u32 + header.len)?;
            }
            self.counters.vsock_packets_in += headers.len() as u64;
            budget = budget.saturating_sub(headers.len().max(1));
        }
        Ok(budget == 0)
    }

    /// Gives the next waiting connection its turn. Returns a header for each of `buffers` that it used.
    fn serve_next<'m>(
        &mut self,
        memory: &'m Memory,
        rx: &mut Queue,
        buffers: &mut Vec<Buffer<'m>>,
    ) -> Result<Vec<Header>, Error> {
        let mut headers = Vec::new();
        let Some(ports) = self.waiting.pop_front() else { return Ok(headers) };
        let Some(connection) = self.connections.get_mut(&ports) else { return Ok(headers) };
        connection.queued = false;
        if let Some(op) = connection.due() {
            headers.push(connection.emit(op, 0));
        } else if let Some((bytes, packets)) = connection.allowance() {
            // One read fills many buffers.
            let expected = connection.appetite() / LINUX_PAYLOAD + 1;
            let (mut room, mut sizes) = (Spans::with_capacity(expected), Vec::with_capacity(expected));
            buffers.reserve(expected);
            headers.reserve(expected);
            while let Some(buffer) = buffers.get_mut(sizes.len()) {
                let payload = buffer.payload.take(MAX_PAYLOAD.min(bytes - room.len()));
                sizes.push(payload.len());
                room.append(payload);
                if room.len() < bytes.min(connection.appetite()) && sizes.len() < packets {
                    buffers.extend(chain::pop(rx, memory)?.map(Buffer::new).transpose()?);
                }
            }
            let mut left = connection.read(&room);
            self.counters.vsock_syscalls += 1;
            for size in sizes {
                let len = size.min(left);
                left -= len;
                headers.extend((len > 0).then(|| connection.emit(DATA, len as u32)));
            }
        }
        self.review(ports);
        Ok(headers)
    }
}

fn interest(ports: Ports, more: EpollFlags) -> EpollEvent {
    let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLRDHUP | EpollFlags::EPOLLET | more;
    EpollEvent::new(flags, u64::from(ports.host) << 32 | u64::from(ports.guest))
}

/// Room for one packet in the guest.
struct Buffer<'m> {
    head: u16,
    header: Spans<'m>,
    payload: Spans<'m>,
}

impl<'m> Buffer<'m> {
    fn new(mut chain: chain::Chain<'m>) -> Result<Self, Error> {
        let header = chain.writable.take(HEADER_LEN);
        if chain.writable.is_empty() {
            Err(Error::InvalidChain)
        } else {
            Ok(Self { head: chain.head, header, payload: chain.writable })
        }
    }
}
