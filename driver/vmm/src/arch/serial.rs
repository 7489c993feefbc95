//! The console: a 16550 on COM1, and the only device in the I/O port space.

use std::fs::File;
use std::io::{self, LineWriter, Write};

use kvm_ioctls::VmFd;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::debug;
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::EventFd;

use crate::error::{During, Error};

const FIRST_PORT: u16 = 0x3f8;
const IRQ: u32 = 4;

const REGISTERS: u16 = 8;
const DIVISOR_LOW: u16 = 0;
const DIVISOR_HIGH: u16 = 1;
const INTERRUPT_ENABLE: u16 = 1;
const LINE_CONTROL: u16 = 3;
const MODEM_CONTROL: u16 = 4;
/// In `LINE_CONTROL`: makes the first two registers the divisor.
const DIVISOR_LATCH: u8 = 0x80;

#[derive(Debug, Serialize, Deserialize)]
pub struct SerialState {
    divisor_low: u8,
    divisor_high: u8,
    interrupt_enable: u8,
    line_control: u8,
    modem_control: u8,
}

struct Interrupt(EventFd);

impl Trigger for Interrupt {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

pub struct SerialPort(Mutex<Serial<Interrupt, NoEvents, LineWriter<File>>>);

impl SerialPort {
    pub fn new(vm: &VmFd, console: File) -> Result<Self, Error> {
        let interrupt = EventFd::new(libc::EFD_NONBLOCK | libc::EFD_CLOEXEC).during("make an eventfd")?;
        vm.register_irqfd(&interrupt, IRQ).during("wire the console")?;
        Ok(Self(Mutex::new(Serial::new(Interrupt(interrupt), LineWriter::new(console)))))
    }

    pub fn read(&self, port: u16) -> u8 {
        match port.wrapping_sub(FIRST_PORT) {
            register @ 0..REGISTERS => self.0.lock().read(register as u8),
            // All ones would be a CMOS clock that is for ever busy.
            _ => 0,
        }
    }

    /// A console that nobody reads any more must not stop the guest.
    pub fn write(&self, port: u16, value: u8) {
        if let register @ 0..REGISTERS = port.wrapping_sub(FIRST_PORT)
            && let Err(error) = self.0.lock().write(register as u8, value)
        {
            debug!(?error, "dropped a byte of the console");
        }
    }

    pub fn flush(&self) {
        if let Err(error) = self.0.lock().writer_mut().flush() {
            debug!(%error, "dropped the console's last line");
        }
    }

    pub fn save(&self) -> SerialState {
        let state = self.0.lock().state();
        SerialState {
            divisor_low: state.baud_divisor_low,
            divisor_high: state.baud_divisor_high,
            interrupt_enable: state.interrupt_enable,
            line_control: state.line_control,
            modem_control: state.modem_control,
        }
    }

    pub fn restore(&self, state: &SerialState) {
        for (register, value) in [
            (LINE_CONTROL, DIVISOR_LATCH),
            (DIVISOR_LOW, state.divisor_low),
            (DIVISOR_HIGH, state.divisor_high),
            (LINE_CONTROL, 0),
            (INTERRUPT_ENABLE, state.interrupt_enable),
            (LINE_CONTROL, state.line_control),
            (MODEM_CONTROL, state.modem_control),
        ] {
            self.write(FIRST_PORT + register, value);
        }
    }
}
