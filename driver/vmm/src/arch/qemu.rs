//! The machine that QEMU emulates.

use std::time::{Duration, Instant};

use super::cpu::INTERRUPT_FLAG;

pub const PROGRAM: &str = "qemu-system-x86_64";
/// Without a real-time clock, Linux waits a second for one and then mounts its disk in 1970.
pub const MACHINE: &str = "microvm,acpi=off,rtc=on";
/// Five-level paging only costs time, and QEMU 7.2 computes the wide AES instructions wrongly.
pub const CPU: &str = "max,la57=off,vaes=off";

/// The emulated CPU counts at the host's rate, which the guest cannot measure well by itself.
pub fn kernel_options() -> String {
    let first = Reading::best();
    std::thread::sleep(Duration::from_millis(4));
    let last = Reading::best();
    let khz = u128::from(last.ticks.wrapping_sub(first.ticks)) * 1_000_000 / (last.time - first.time).as_nanos();
    format!("tsc_early_khz={khz}")
}

/// Whether every CPU in the answer to `info registers -a` is halted with interrupts off.
pub fn are_halted(registers: &str) -> bool {
    let is_halted = |line: &str| {
        let flags = line.split(' ').find_map(|field| field.strip_prefix("RFL=").or(field.strip_prefix("EFL=")));
        let flags = flags.and_then(|flags| u64::from_str_radix(flags, 16).ok());
        line.contains("HLT=1") && flags.is_some_and(|flags| flags & INTERRUPT_FLAG == 0)
    };
    let mut cpus = registers.lines().filter(|line| line.contains("HLT=")).peekable();
    cpus.peek().is_some() && cpus.all(is_halted)
}

/// The time-stamp counter beside the clock.
struct Reading {
    ticks: u64,
    time: Instant,
    /// The ticks that reading the clock took.
    uncertainty: u64,
}

impl Reading {
    fn take() -> Self {
        // SAFETY: every x86-64 CPU has the instruction.
        let counter = || unsafe { std::arch::x86_64::_rdtsc() };
        let ticks = counter();
        let time = Instant::now();
        Self { ticks, time, uncertainty: counter().wrapping_sub(ticks) }
    }

    /// Of several readings, the quickest is the one that was not interrupted.
    fn best() -> Self {
        (0..8).map(|_| Self::take()).min_by_key(|reading| reading.uncertainty).expect("there are readings")
    }
}
