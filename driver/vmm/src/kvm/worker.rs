//! The thread for the devices whose work may block.

use std::convert::Infallible;
use std::sync::Arc;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use parking_lot::Mutex;

use super::mmio::Transport;
use crate::error::{During, Error};
use crate::virtio::Device;

struct Slot {
    transport: Arc<Transport>,
    device: Mutex<Box<dyn Device>>,
}

impl Slot {
    fn serve(&self) -> Result<(), Error> {
        while self.transport.serve(&mut **self.device.lock())?.more {}
        Ok(())
    }
}

#[derive(Default)]
pub struct Worker(Vec<Slot>);

impl Worker {
    pub fn add(&mut self, transport: Arc<Transport>, device: Box<dyn Device>) {
        self.0.push(Slot { transport, device: Mutex::new(device) });
    }

    pub fn run(&self) -> Result<Infallible, Error> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).during("watch the queues")?;
        for (index, slot) in (0..).zip(&self.0) {
            let event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, index);
            epoll.add(slot.transport.kick_fd(), event).during("watch a queue")?;
        }
        // A restored guest may have requests waiting, and will not kick again.
        self.serve_all()?;
        let mut events = vec![EpollEvent::empty(); self.0.len()];
        loop {
            let count = match epoll.wait(&mut events, EpollTimeout::NONE) {
                Err(nix::Error::EINTR) => continue,
                count => count.during("wait for the queues")?,
            };
            for event in &events[..count] {
                self.0[event.data() as usize].serve()?;
            }
        }
    }

    /// With the vCPUs still, this leaves no request half done.
    pub fn serve_all(&self) -> Result<(), Error> {
        self.0.iter().try_for_each(Slot::serve)
    }
}
