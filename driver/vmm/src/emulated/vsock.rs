//! Serves QEMU's vsock device, as a vhost-user back end.

use std::convert::Infallible;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};

use tracing::{debug, info};
use vhost::vhost_user::{Listener, VhostUserProtocolFeatures};
use vhost_user_backend::{VhostUserBackendMut, VhostUserDaemon, VringMutex, VringT};
use virtio_queue::QueueT;
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic};
use vmm_sys_util::epoll::EventSet;

use super::features::FEATURES;
use super::fs;
use super::monitor::Monitor;
use crate::confine::{self, Profile};
use crate::control::{self, Command, Reply, Wires};
use crate::error::{During, Error};
use crate::process::end;
use crate::virtio::vsock::Vsock;
use crate::virtio::{Device, Memory, QUEUE_SIZE};

/// The event for the device's own sockets; lower numbers are the queues' and the daemon's.
const SOCKETS: u64 = 4;

pub fn serve(
    listener: UnixListener,
    monitor: UnixStream,
    shares: Option<fs::Sockets>,
    wires: Wires,
    agent_port: u32,
) -> Result<Infallible, Error> {
    let vsock = Vsock::new(agent_port, wires.agent).during("make the vsock device")?;
    vsock.wake_on(&wires.control, false).during("watch the control socket")?;
    let monitor = Arc::new(Monitor::new(monitor)?);
    vsock.wake_on(monitor.resumed(), true).during("watch QEMU's monitor")?;
    let sockets = vsock.as_fd().as_raw_fd();
    confine::apply(Profile::Vmm)?;
    let control = Arc::new(wires.control);
    start_listening(monitor.clone(), control.clone())?;
    let _shares = shares.map(|sockets| fs::start(sockets, &monitor, control.clone())).transpose()?;
    let memory = GuestMemoryAtomic::new(Memory::new());
    let backend = Arc::new(Mutex::new(Backend { vsock, monitor, control, memory: memory.clone() }));
    let mut daemon = VhostUserDaemon::new("vsock".into(), backend, memory).during("start the vsock device")?;
    for handler in daemon.get_epoll_handlers() {
        handler.register_listener(sockets, EventSet::IN, SOCKETS).during("watch the vsock device")?;
    }
    daemon.start(&mut Listener::from(listener)).during("start the vsock device")?;
    info!("the guest is running on QEMU");
    if let Err(error) = daemon.wait() {
        debug!(%error, "the link to QEMU broke");
    }
    Err(Error::EmulatorEnded)
}

fn start_listening(monitor: Arc<Monitor>, control: Arc<OwnedFd>) -> Result<(), Error> {
    let listen = move || {
        if let Err(error) = monitor.listen(control.as_fd()) {
            end(Some(control.as_fd()), &error)
        }
    };
    std::thread::Builder::new().name("monitor".into()).spawn(listen).map(drop).during("start a thread")
}

struct Backend {
    vsock: Vsock,
    monitor: Arc<Monitor>,
    control: Arc<OwnedFd>,
    memory: GuestMemoryAtomic<Memory>,
}

impl Backend {
    fn turn(&mut self, rx: &VringMutex, tx: &VringMutex) -> Result<(), Error> {
        let memory = self.memory.memory();
        loop {
            if self.vsock.wait(false).during("wait for sockets")? {
                self.obey()?;
            }
            let mut rx = rx.get_mut();
            let mut tx = tx.get_mut();
            if !rx.get_queue().ready() || !tx.get_queue().ready() {
                return Ok(());
            }
            let turn = self.vsock.turn(&memory, rx.get_queue_mut(), tx.get_queue_mut())?;
            // The queues share one interrupt line.
            if turn.interrupt {
                rx.signal_used_queue().during("interrupt the guest")?;
            }
            if !turn.more {
                return Ok(());
            }
        }
    }

    fn obey(&mut self) -> Result<(), Error> {
        while let Some((command, files)) = control::next_command(&*self.control)? {
            let reply = match command {
                Command::Connect(port) => {
                    self.vsock.connect_passed(port, files);
                    continue;
                }
                Command::Counters => Reply::Counters(self.vsock.counters()),
                Command::RetryDisk => {
                    self.monitor.retry_disk();
                    Reply::Done
                }
                Command::EndIfHalted => {
                    self.monitor.end_if_halted();
                    Reply::Done
                }
                _ => Reply::Failed { message: "the emulated engine cannot do that".into(), no_space: false },
            };
            control::send(&*self.control, &reply, &[]).during("answer the keeper")?;
        }
        Ok(())
    }
}

impl VhostUserBackendMut for Backend {
    type Bitmap = ();
    type Vring = VringMutex;

    fn num_queues(&self) -> usize {
        2
    }

    fn max_queue_size(&self) -> usize {
        usize::from(QUEUE_SIZE) * 4
    }

    fn features(&self) -> u64 {
        FEATURES
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        VhostUserProtocolFeatures::CONFIG
    }

    fn set_event_idx(&mut self, _: bool) {}

    fn get_config(&self, offset: u32, size: u32) -> Vec<u8> {
        self.vsock.identity().config.into_iter().skip(offset as usize).take(size as usize).collect()
    }

    fn update_memory(&mut self, memory: GuestMemoryAtomic<Memory>) -> io::Result<()> {
        self.memory = memory;
        Ok(())
    }

    fn handle_event(&mut self, _: u16, _: EventSet, vrings: &[VringMutex], _: usize) -> io::Result<()> {
        self.turn(&vrings[0], &vrings[1]).or_else(|error| end(Some(self.control.as_fd()), &error))
    }
}
