//! The table from which Linux learns its CPUs and interrupt lines (MultiProcessor Specification 1.4, chapter 4).

use zerocopy::{Immutable, IntoBytes};

use super::layout::{IO_APIC, LOCAL_APIC, MP_TABLE};

const REVISION: u8 = 4;
const ISA_INTERRUPTS: u8 = 16;

// Types of entry.
const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC_ENTRY: u8 = 2;
const IO_INTERRUPT: u8 = 3;
const LOCAL_INTERRUPT: u8 = 4;

const ENABLED: u8 = 1;
const BOOT_PROCESSOR: u8 = 2;
const FAMILY_6: u32 = 0x600;
const FPU_AND_APIC: u32 = 0x201;

// Types of interrupt.
const VECTORED: u8 = 0;
const NMI: u8 = 1;
const FROM_THE_PIC: u8 = 3;
const ALL_APICS: u8 = 0xff;

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct FloatingPointer {
    signature: [u8; 4],
    table_address: u32,
    /// In units of 16 bytes.
    length: u8,
    revision: u8,
    checksum: u8,
    features: [u8; 5],
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct TableHeader {
    signature: [u8; 4],
    length: u16,
    revision: u8,
    checksum: u8,
    oem_id: [u8; 8],
    product_id: [u8; 12],
    oem_table_address: u32,
    oem_table_size: u16,
    entry_count: u16,
    local_apic_address: u32,
    extended_table: [u8; 4],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Processor {
    entry_type: u8,
    apic_id: u8,
    apic_version: u8,
    flags: u8,
    signature: u32,
    features: u32,
    reserved: [u32; 2],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Bus {
    entry_type: u8,
    id: u8,
    name: [u8; 6],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct IoApic {
    entry_type: u8,
    id: u8,
    version: u8,
    flags: u8,
    address: u32,
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct Interrupt {
    entry_type: u8,
    interrupt_type: u8,
    flags: u16,
    source_bus: u8,
    source_irq: u8,
    apic_id: u8,
    pin: u8,
}

#[derive(Default)]
struct Entries {
    bytes: Vec<u8>,
    count: u16,
}

impl Entries {
    fn push(&mut self, entry: impl IntoBytes + Immutable) {
        self.bytes.extend(entry.as_bytes());
        self.count += 1;
    }
}

/// Lists the CPUs, and wires each ISA interrupt to the same pin of the I/O APIC.
fn entries(vcpus: u8) -> Entries {
    let mut entries = Entries::default();
    for apic_id in 0..vcpus {
        entries.push(Processor {
            entry_type: PROCESSOR,
            apic_id,
            apic_version: 0x14,
            flags: if apic_id == 0 { ENABLED | BOOT_PROCESSOR } else { ENABLED },
            signature: FAMILY_6,
            features: FPU_AND_APIC,
            reserved: [0; 2],
        });
    }
    let io_apic = vcpus;
    entries.push(Bus { entry_type: BUS, id: 0, name: *b"ISA   " });
    entries.push(IoApic { entry_type: IO_APIC_ENTRY, id: io_apic, version: 0x11, flags: ENABLED, address: IO_APIC });
    for irq in 0..ISA_INTERRUPTS {
        entries.push(Interrupt {
            entry_type: IO_INTERRUPT,
            interrupt_type: VECTORED,
            source_irq: irq,
            apic_id: io_apic,
            pin: irq,
            ..Interrupt::default()
        });
    }
    for (interrupt_type, apic_id, pin) in [(FROM_THE_PIC, 0, 0), (NMI, ALL_APICS, 1)] {
        entries.push(Interrupt { entry_type: LOCAL_INTERRUPT, interrupt_type, apic_id, pin, ..Interrupt::default() });
    }
    entries
}

/// The byte that makes all of `parts` add up to zero.
fn checksum(parts: &[&[u8]]) -> u8 {
    parts.concat().iter().fold(0, |sum: u8, byte| sum.wrapping_sub(*byte))
}

/// The bytes that go at [`MP_TABLE`].
pub fn build(vcpus: u8) -> Vec<u8> {
    let entries = entries(vcpus);
    let mut pointer = FloatingPointer {
        signature: *b"_MP_",
        table_address: MP_TABLE as u32 + size_of::<FloatingPointer>() as u32,
        length: 1,
        revision: REVISION,
        ..FloatingPointer::default()
    };
    pointer.checksum = checksum(&[pointer.as_bytes()]);
    let mut header = TableHeader {
        signature: *b"PCMP",
        length: (size_of::<TableHeader>() + entries.bytes.len()) as u16,
        revision: REVISION,
        oem_id: *b"BERTH   ",
        product_id: *b"MICROVM     ",
        entry_count: entries.count,
        local_apic_address: LOCAL_APIC,
        ..TableHeader::default()
    };
    header.checksum = checksum(&[header.as_bytes(), &entries.bytes]);
    [pointer.as_bytes(), header.as_bytes(), &entries.bytes].concat()
}
