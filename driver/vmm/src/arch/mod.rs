//! All that is particular to x86-64. Another architecture would provide the same modules.

pub mod boot;
pub mod cpu;
pub mod cpuid;
pub mod host;
mod kaslr;
pub mod layout;
mod mp_table;
pub mod platform;
pub mod qemu;
pub mod serial;

/// The guest ends its machine with a triple fault, on a panic too. Its devices reach all of its memory, so one with some
/// above 4 GiB need not clear 64 MiB for bounce buffers.
pub const KERNEL_OPTIONS: &str = "console=ttyS0 reboot=t no_timer_check tsc=reliable swiotlb=noforce";
/// KVM keeps its clock true on any host that a guest is restored on. It cannot promise that of the time-stamp counter.
pub const KVM_KERNEL_OPTIONS: &str = " clocksource=kvm-clock";
