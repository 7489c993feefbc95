//! Where the devices are: virtio pages and interrupt lines, and the serial port.

use std::fs::File;
use std::io::{self, LineWriter, Write};

use kvm_bindings::{KVM_MEM_READONLY, kvm_userspace_memory_region};
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_QUEUE_NOTIFY};
use vm_memory::MmapRegion;
use vm_superio::serial::{NoEvents, SerialState};
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::EventFd;

use super::memory::{GAP, PAGE};
use super::mmio::{Transport, TransportState};
use super::vhost_fs::VhostFs;
use crate::virtio::Identity;
use crate::{During, Error, Memory};

const FIRST_PAGE: u64 = GAP.start;
/// The ISA interrupt of the device at each position.
const IRQS: [u32; 12] = [5, 6, 7, 9, 10, 11, 12, 14, 15, 3, 8, 13];
const SERIAL_PORT: u16 = 0x3f8;
const SERIAL_IRQ: u32 = 4;

struct SerialIrq(EventFd);

impl Trigger for SerialIrq {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct BusState {
    devices: Vec<TransportState>,
    /// Divisor low and high, interrupt enable, line control and modem control.
    serial: [u8; 5],
}

pub struct Bus {
    devices: Vec<Transport>,
    /// They hold the last positions.
    shares: Vec<VhostFs>,
    serial: Mutex<Serial<SerialIrq, NoEvents, LineWriter<File>>>,
    /// Takes the guest's acknowledgements, which nobody needs.
    _acknowledged: EventFd,
}

/// Gives the guest the read-only pages that show the devices' registers, in memory slot 2.
pub fn map_registers(vm: &VmFd) -> Result<&'static MmapRegion, Error> {
    let pages = Box::leak(Box::new(MmapRegion::new(IRQS.len() * PAGE).during("map the device registers")?));
    let (memory_size, userspace_addr) = (pages.size() as u64, pages.as_ptr() as u64);
    let slot = kvm_userspace_memory_region {
        slot: 2,
        flags: KVM_MEM_READONLY,
        guest_phys_addr: FIRST_PAGE,
        memory_size,
        userspace_addr,
    };
    // SAFETY: the pages are leaked, so they stay mapped, and they lie in the gap that RAM leaves.
    unsafe { vm.set_user_memory_region(slot) }.during("map the device registers")?;
    Ok(pages)
}

fn page(position: usize) -> u64 {
    FIRST_PAGE + (position * PAGE) as u64
}

impl Bus {
    pub fn new(
        vm: &VmFd,
        memory: &Memory,
        pages: &'static MmapRegion,
        mut identities: Vec<Identity>,
        shares: Vec<VhostFs>,
        console: File,
    ) -> Result<Self, Error> {
        let event = || EventFd::new(libc::EFD_NONBLOCK | libc::EFD_CLOEXEC).during("make an eventfd");
        let (acknowledged, serial_irq, own) = (event()?, event()?, identities.len());
        vm.register_irqfd(&serial_irq, SERIAL_IRQ).during("wire the console")?;
        identities.extend(shares.iter().enumerate().map(|(index, share)| share.identity(index)));
        let mut devices = Vec::new();
        for ((position, identity), irq) in identities.into_iter().enumerate().zip(IRQS) {
            let kicks = if position < own { 1 } else { identity.queues };
            let device = Transport::new(identity, memory.clone(), pages, position, kicks)?;
            let register = |offset: u32| IoEventAddress::Mmio(page(position) + u64::from(offset));
            let notify = register(VIRTIO_MMIO_QUEUE_NOTIFY);
            match &device.kicks[..] {
                [shared] => vm.register_ioevent(shared, &notify, NoDatamatch),
                each => (0_u32..).zip(each).try_for_each(|(queue, kick)| vm.register_ioevent(kick, &notify, queue)),
            }
            .and_then(|()| vm.register_ioevent(&acknowledged, &register(VIRTIO_MMIO_INTERRUPT_ACK), NoDatamatch))
            .and_then(|()| vm.register_irqfd(&device.irq, irq))
            .during("wire a device")?;
            devices.push(device);
        }
        let serial = Mutex::new(Serial::new(SerialIrq(serial_irq), LineWriter::new(console)));
        Ok(Self { devices, shares, serial, _acknowledged: acknowledged })
    }

    pub fn device(&self, position: usize) -> &Transport {
        &self.devices[position]
    }

    pub fn kernel_options(&self) -> String {
        let option = |position| format!(" virtio_mmio.device=4K@{:#x}:{}", page(position), IRQS[position]);
        (0..self.devices.len()).map(option).collect()
    }

    pub fn write_register(&self, address: u64, data: &[u8]) -> Result<(), Error> {
        let offset = address.wrapping_sub(FIRST_PAGE) as usize;
        let position = offset / PAGE;
        let (Some(device), Ok(value)) = (self.devices.get(position), data.try_into()) else { return Ok(()) };
        let share = position.checked_sub(self.devices.len() - self.shares.len()).map(|index| &self.shares[index]);
        device.write((offset % PAGE) as u32, u32::from_le_bytes(value), |memory, features, queues| {
            share.map_or(Ok(()), |share| share.activate(memory, features, queues, device))
        })
    }

    pub fn read_port(&self, port: u16) -> u8 {
        match port.wrapping_sub(SERIAL_PORT) {
            register @ 0..8 => self.serial.lock().read(register as u8),
            // All ones would be a CMOS clock that is for ever busy.
            _ => 0,
        }
    }

    pub fn write_port(&self, port: u16, value: u8) {
        if let register @ 0..8 = port.wrapping_sub(SERIAL_PORT) {
            // A console that nobody reads any more must not stop the guest.
            let _ = self.serial.lock().write(register as u8, value);
        }
    }

    pub fn flush_console(&self) {
        let _ = self.serial.lock().writer_mut().flush();
    }

    pub fn save(&self) -> BusState {
        let SerialState { baud_divisor_low, baud_divisor_high, interrupt_enable, line_control, modem_control, .. } =
            self.serial.lock().state();
        let serial = [baud_divisor_low, baud_divisor_high, interrupt_enable, line_control, modem_control];
        BusState { devices: self.devices.iter().map(Transport::save).collect(), serial }
    }

    pub fn restore(&self, state: &BusState) -> Result<(), Error> {
        let [low, high, interrupts, line, modem] = state.serial;
        // The divisor hides behind the top bit of the line control register.
        for (register, value) in [(3, 0x80), (0, low), (1, high), (3, 0), (1, interrupts), (3, line), (4, modem)] {
            self.write_port(SERIAL_PORT + register, value);
        }
        self.devices.iter().zip(&state.devices).try_for_each(|(device, saved)| device.restore(saved))
    }
}
