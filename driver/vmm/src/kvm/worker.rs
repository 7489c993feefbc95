//! A thread for devices whose work may block.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use parking_lot::{Mutex, MutexGuard};

use super::mmio::Transport;
use crate::control::{self, Reply};
use crate::error::{During, Error};
use crate::virtio::{Device, QUEUE_SIZE};

/// While it lasts, a device has no request half done, and takes no other.
pub type Held<'a> = MutexGuard<'a, Option<Box<dyn Device>>>;

struct Slot {
    transport: Arc<Transport>,
    /// `None` once it has been closed.
    device: Mutex<Option<Box<dyn Device>>>,
}

pub struct Worker {
    slots: Vec<Slot>,
    control: Arc<OwnedFd>,
    /// The keeper has been told of a full disk, and has not answered yet.
    reported_full: AtomicBool,
}

impl Worker {
    pub fn new(control: Arc<OwnedFd>) -> Self {
        Self { slots: Vec::new(), control, reported_full: AtomicBool::new(false) }
    }

    pub fn add(&mut self, transport: Arc<Transport>, device: Box<dyn Device>) {
        self.slots.push(Slot { transport, device: Mutex::new(Some(device)) });
    }

    pub fn run(&self) -> Result<Infallible, Error> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).during("watch the queues")?;
        for (index, slot) in (0..).zip(&self.slots) {
            let event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, index);
            epoll.add(slot.transport.kick_fd(), event).during("watch a queue")?;
            if let Some(source) = slot.device.lock().as_ref().and_then(|device| device.wakes_on()) {
                epoll.add(source, event).during("watch a device")?;
            }
        }
        // A restored guest may have requests waiting, and will not kick again.
        self.slots.iter().try_for_each(|slot| self.serve(slot, &mut slot.device.lock()))?;
        let mut events = vec![EpollEvent::empty(); self.slots.len()];
        loop {
            let count = match epoll.wait(&mut events, EpollTimeout::NONE) {
                Err(nix::Error::EINTR) => continue,
                count => count.during("wait for the queues")?,
            };
            for event in &events[..count] {
                let slot = &self.slots[event.data() as usize];
                self.serve(slot, &mut slot.device.lock())?;
            }
        }
    }

    /// Finishes what the devices have been asked. The vCPUs must be still.
    pub fn hold(&self) -> Result<Vec<Held<'_>>, Error> {
        self.slots.iter().map(|slot| self.finish(slot)).collect()
    }

    fn finish<'a>(&self, slot: &'a Slot) -> Result<Held<'a>, Error> {
        let mut device = slot.device.lock();
        // Each turn ends a request at least, unless the guest has a disk read into its own queue.
        for _ in 0..=QUEUE_SIZE {
            self.serve(slot, &mut device)?;
            if !device.as_mut().is_some_and(|device| device.settle()) || !slot.transport.is_running() {
                return Ok(device);
            }
        }
        Err("its requests do not come to an end").during("still a device")
    }

    /// Returns once its devices have closed their files.
    pub fn close(&self) {
        for mut device in self.slots.iter().filter_map(|slot| slot.device.lock().take()) {
            device.settle();
        }
    }

    /// Has the worker's own thread try the stalled requests again.
    pub fn retry(&self) -> Result<(), Error> {
        self.reported_full.store(false, Ordering::SeqCst);
        self.slots.iter().try_for_each(|slot| slot.transport.kick.write(1).during("kick a device"))
    }

    fn serve(&self, slot: &Slot, device: &mut Option<Box<dyn Device>>) -> Result<(), Error> {
        let Some(device) = device else { return Ok(()) };
        loop {
            let turn = slot.transport.serve(&mut **device)?;
            if turn.stalled && !self.reported_full.swap(true, Ordering::SeqCst) {
                control::send(&*self.control, &Reply::DiskFull, &[]).during("tell the keeper")?;
            }
            if !turn.more {
                return Ok(());
            }
        }
    }
}
