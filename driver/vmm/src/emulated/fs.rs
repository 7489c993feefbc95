//! Serves QEMU's virtio-fs device, as a vhost-user back end.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};

use vhost::vhost_user::{Listener, VhostUserProtocolFeatures};
use vhost_user_backend::{VhostUserBackendMut, VhostUserDaemon, VringMutex, VringT};
use virtio_queue::{Queue, QueueT};
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic};
use vmm_sys_util::epoll::EventSet;

use super::features::FEATURES;
use super::monitor::Monitor;
use crate::error::{During, Error};
use crate::process::end;
use crate::virtio::fs::{Fs, QUEUE_SIZE, QUEUES};
use crate::virtio::{Device, Memory};

/// The event for replies, and for QEMU's going on after a stop. Lower numbers are the queues' and the daemon's.
const WAKE: u64 = 4;

pub struct Sockets {
    pub qemu: UnixListener,
    pub server: UnixStream,
}

/// The device is served, on threads of its own, for as long as the result is kept.
pub fn start(sockets: Sockets, monitor: &Monitor, control: Arc<OwnedFd>) -> Result<impl Sized + use<>, Error> {
    let sources = [sockets.server.as_raw_fd(), monitor.resumed().as_raw_fd()];
    let device = Fs::new(sockets.server).during("make the device for shares")?;
    let memory = GuestMemoryAtomic::new(Memory::new());
    let backend = Arc::new(Mutex::new(Backend { device, control, memory: memory.clone() }));
    let mut daemon = VhostUserDaemon::new("shares".into(), backend, memory).during("start the device for shares")?;
    for handler in daemon.get_epoll_handlers() {
        for source in sources {
            let events = EventSet::IN | EventSet::EDGE_TRIGGERED;
            handler.register_listener(source, events, WAKE).during("watch the device for shares")?;
        }
    }
    daemon.start(&mut Listener::from(sockets.qemu)).during("start the device for shares")?;
    Ok(daemon)
}

struct Backend {
    device: Fs,
    control: Arc<OwnedFd>,
    memory: GuestMemoryAtomic<Memory>,
}

impl Backend {
    fn turn(&mut self, vrings: &[VringMutex]) -> Result<(), Error> {
        let memory = self.memory.memory();
        loop {
            let mut vrings = [vrings[0].get_mut(), vrings[1].get_mut()];
            if !vrings.iter().all(|vring| vring.get_queue().ready()) {
                return Ok(());
            }
            // A device wants its queues side by side.
            let mut queues: [Queue; QUEUES] = vrings.each_mut().map(|vring| std::mem::take(vring.get_queue_mut()));
            let turn = self.device.serve(&memory, &mut queues);
            for (vring, queue) in vrings.iter_mut().zip(queues) {
                *vring.get_queue_mut() = queue;
            }
            let turn = turn?;
            // The queues share one interrupt line.
            if turn.interrupt {
                vrings[1].signal_used_queue().during("interrupt the guest")?;
            }
            if !turn.more {
                return Ok(());
            }
        }
    }
}

impl VhostUserBackendMut for Backend {
    type Bitmap = ();
    type Vring = VringMutex;

    fn num_queues(&self) -> usize {
        QUEUES
    }

    fn max_queue_size(&self) -> usize {
        QUEUE_SIZE.into()
    }

    fn features(&self) -> u64 {
        FEATURES
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        VhostUserProtocolFeatures::empty()
    }

    fn set_event_idx(&mut self, _: bool) {}

    fn update_memory(&mut self, memory: GuestMemoryAtomic<Memory>) -> io::Result<()> {
        self.memory = memory;
        Ok(())
    }

    fn handle_event(&mut self, _: u16, _: EventSet, vrings: &[VringMutex], _: usize) -> io::Result<()> {
        self.turn(vrings).or_else(|error| end(Some(self.control.as_fd()), &error))
    }
}
