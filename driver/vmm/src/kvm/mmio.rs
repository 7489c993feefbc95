//! The virtio-mmio transport (virtio 1.2, section 4.2).
//!
//! The guest reads a device's registers from a page of read-only memory, so no read leaves the guest. Only
//! writes trap, and the two frequent ones (notify, acknowledge) end in the kernel at an ioeventfd. For that the
//! interrupt status always reads "a buffer was used", which costs a driver one look at its queues.

use std::os::fd::{AsRawFd, BorrowedFd};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::VIRTIO_CONFIG_S_DRIVER_OK;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueState, QueueT};
use vm_memory::{Bytes, MmapRegion, VolatileMemory};
use vmm_sys_util::eventfd::EventFd;

use super::interrupt::InterruptLine;
use crate::arch::layout::PAGE;
use crate::error::{During, Error};
use crate::virtio::{COMMON_FEATURES, Device, Identity, Memory, Turn};

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
struct Registers {
    status: u32,
    device_features_half: u32,
    driver_features_half: u32,
    driver_features: u64,
    selected_queue: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "QueueState")]
struct QueueFields {
    max_size: u16,
    next_avail: u16,
    next_used: u16,
    event_idx_enabled: bool,
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedQueue(#[serde(with = "QueueFields")] QueueState);

#[derive(Debug, Serialize, Deserialize)]
pub struct TransportState {
    registers: Registers,
    queues: Vec<SavedQueue>,
}

/// What the driver has set.
struct State {
    registers: Registers,
    queues: Vec<Queue>,
    /// Whether the device has heard that the driver has started it.
    activated: bool,
}

impl State {
    fn is_running(&self) -> bool {
        self.registers.status & VIRTIO_CONFIG_S_DRIVER_OK != 0
    }
}

pub struct Transport {
    /// Signalled whenever the device is to be served.
    pub kick: EventFd,
    interrupt: InterruptLine,
    identity: Identity,
    memory: Memory,
    pages: &'static MmapRegion,
    position: usize,
    state: Mutex<State>,
}

pub fn new_event() -> Result<EventFd, Error> {
    EventFd::new(libc::EFD_NONBLOCK | libc::EFD_CLOEXEC).during("make an eventfd")
}

impl Transport {
    pub fn new(
        identity: Identity,
        interrupt: InterruptLine,
        memory: Memory,
        pages: &'static MmapRegion,
        position: usize,
    ) -> Result<Self, Error> {
        let queues = (0..identity.queues).map(|_| Queue::new(identity.queue_size)).collect::<Result<Vec<_>, _>>()?;
        let transport = Self {
            kick: new_event()?,
            interrupt,
            identity,
            memory,
            pages,
            position,
            state: Mutex::new(State { registers: Registers::default(), queues, activated: false }),
        };
        transport.show(VIRTIO_MMIO_MAGIC_VALUE, b"virt");
        transport.show(VIRTIO_MMIO_VERSION, &2_u32.to_le_bytes());
        transport.set_visible(true);
        transport.show(VIRTIO_MMIO_INTERRUPT_STATUS, &VIRTIO_MMIO_INT_VRING.to_le_bytes());
        // A length of all ones says that there is no shared memory region.
        transport.show(VIRTIO_MMIO_SHM_LEN_LOW, &[0xff; 8]);
        transport.show(VIRTIO_MMIO_CONFIG, &transport.identity.config);
        transport.refresh(&transport.state.lock());
        Ok(transport)
    }

    /// Linux passes over a place whose device id is 0, and can be told to look again.
    pub fn set_visible(&self, visible: bool) {
        self.show(VIRTIO_MMIO_DEVICE_ID, &if visible { self.identity.kind } else { 0 }.to_le_bytes());
    }

    pub fn is_running(&self) -> bool {
        self.state.lock().is_running()
    }

    pub fn kick_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `self` owns the descriptor for as long as the borrow lasts.
        unsafe { BorrowedFd::borrow_raw(self.kick.as_raw_fd()) }
    }

    fn show(&self, register: u32, bytes: &[u8]) {
        let written = self.pages.as_volatile_slice().write_slice(bytes, self.position * PAGE + register as usize);
        written.expect("every register lies within its device's page");
    }

    fn refresh(&self, State { registers, queues, .. }: &State) {
        let features =
            (COMMON_FEATURES | self.identity.features).checked_shr(registers.device_features_half.saturating_mul(32));
        let queue = queues.get(registers.selected_queue as usize);
        self.show(VIRTIO_MMIO_DEVICE_FEATURES, &(features.unwrap_or(0) as u32).to_le_bytes());
        self.show(VIRTIO_MMIO_QUEUE_NUM_MAX, &u32::from(queue.map_or(0, Queue::max_size)).to_le_bytes());
        self.show(VIRTIO_MMIO_QUEUE_READY, &u32::from(queue.is_some_and(Queue::ready)).to_le_bytes());
        self.show(VIRTIO_MMIO_STATUS, &registers.status.to_le_bytes());
    }

    /// Takes the guest's write to a register.
    pub fn write(&self, register: u32, value: u32) -> Result<(), Error> {
        let mut state = self.state.lock();
        let running = state.is_running();
        let State { registers, queues, activated } = &mut *state;
        let queue = queues.get_mut(registers.selected_queue as usize).filter(|_| !running);
        match (register, queue) {
            (VIRTIO_MMIO_DEVICE_FEATURES_SEL, _) => registers.device_features_half = value,
            (VIRTIO_MMIO_DRIVER_FEATURES_SEL, _) => registers.driver_features_half = value,
            (VIRTIO_MMIO_DRIVER_FEATURES, _) if !running && registers.driver_features_half < 2 => {
                let offered = COMMON_FEATURES | self.identity.features;
                registers.driver_features |= u64::from(value) << (32 * registers.driver_features_half) & offered;
            }
            (VIRTIO_MMIO_QUEUE_SEL, _) => registers.selected_queue = value,
            (VIRTIO_MMIO_QUEUE_NUM, Some(queue)) => queue.set_size(value as u16),
            (VIRTIO_MMIO_QUEUE_READY, Some(queue)) => queue.set_ready(value == 1),
            (VIRTIO_MMIO_QUEUE_DESC_LOW, Some(queue)) => queue.set_desc_table_address(Some(value), None),
            (VIRTIO_MMIO_QUEUE_DESC_HIGH, Some(queue)) => queue.set_desc_table_address(None, Some(value)),
            (VIRTIO_MMIO_QUEUE_AVAIL_LOW, Some(queue)) => queue.set_avail_ring_address(Some(value), None),
            (VIRTIO_MMIO_QUEUE_AVAIL_HIGH, Some(queue)) => queue.set_avail_ring_address(None, Some(value)),
            (VIRTIO_MMIO_QUEUE_USED_LOW, Some(queue)) => queue.set_used_ring_address(Some(value), None),
            (VIRTIO_MMIO_QUEUE_USED_HIGH, Some(queue)) => queue.set_used_ring_address(None, Some(value)),
            (VIRTIO_MMIO_STATUS, _) if value == 0 => {
                *registers = Registers::default();
                *activated = false;
                queues.iter_mut().for_each(Queue::reset);
            }
            (VIRTIO_MMIO_STATUS, _) => {
                registers.status |= value;
                if !running && value & VIRTIO_CONFIG_S_DRIVER_OK != 0 {
                    let event_idx = registers.driver_features & 1 << VIRTIO_RING_F_EVENT_IDX != 0;
                    queues.iter_mut().for_each(|queue| queue.set_event_idx(event_idx));
                    self.kick.write(1).during("kick a device")?;
                }
            }
            _ => {}
        }
        self.refresh(&state);
        Ok(())
    }

    /// Lets the device work on its queues, if the driver has started it.
    pub fn serve(&self, device: &mut dyn Device) -> Result<Turn, Error> {
        let mut state = self.state.lock();
        if !state.is_running() {
            return Ok(Turn::default());
        }
        if !state.activated {
            device.activate();
            state.activated = true;
        }
        let turn = device.serve(&self.memory, &mut state.queues)?;
        if turn.interrupt {
            self.interrupt.pulse()?;
        }
        Ok(turn)
    }

    pub fn save(&self) -> TransportState {
        let state = self.state.lock();
        TransportState {
            registers: state.registers,
            queues: state.queues.iter().map(|queue| SavedQueue(queue.state())).collect(),
        }
    }

    pub fn restore(&self, saved: &TransportState) -> Result<(), Error> {
        let mut state = self.state.lock();
        state.registers = saved.registers;
        for (queue, SavedQueue(saved)) in state.queues.iter_mut().zip(&saved.queues) {
            *queue = Queue::try_from(*saved)?;
        }
        self.refresh(&state);
        // The controller may have been saved before an interrupt reached it. Older builds left that to a kernel thread.
        self.interrupt.pulse()
    }
}
