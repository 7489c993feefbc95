//! Where things are in the guest's physical address space, and which interrupt lines devices may have.

use std::ops::Range;

pub const PAGE: usize = 4096;

// What a boot puts in the first MiB.
pub const GDT: u64 = 0x500;
pub const BOOT_PARAMETERS: u64 = 0x7000;
pub const BOOT_STACK: u64 = 0x8ff0;
/// Three pages that map the first GiB onto itself.
pub const PAGE_TABLES: u64 = 0x9000;
pub const COMMAND_LINE: u64 = 0x2_0000;
/// The last KiB of base memory, where Linux looks for it.
pub const MP_TABLE: u64 = 0x9_fc00;
pub const HIGH_MEMORY: u64 = 1 << 20;

/// RAM stops here and goes on at 4 GiB; devices live in between.
pub const GAP: Range<u64> = 3 << 30..4 << 30;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
pub const TSS: usize = 0xfffb_d000;

/// The ISA interrupt of the device at each position on the bus.
pub const DEVICE_IRQS: [u32; 12] = [5, 6, 7, 9, 10, 11, 12, 14, 15, 3, 8, 13];
