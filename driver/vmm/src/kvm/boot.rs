//! Direct boot by Linux's 64-bit protocol: the kernel, its parameters, the MP table and long mode.

use std::fs::File;

use kvm_bindings::{kvm_dtable, kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use linux_loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{Elf, KernelLoader};
use vm_memory::{ByteValued, Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use crate::{During, Error, Memory};

const GDT: u64 = 0x500;
const PARAMETERS: u64 = 0x7000;
const STACK: u64 = 0x8ff0;
/// Three pages that map the first GiB onto itself.
const PAGE_TABLES: u64 = 0x9000;
const OPTIONS: u64 = 0x2_0000;
/// The last KiB of base memory, where Linux looks for it.
const MP_TABLE: u64 = 0x9_fc00;
const HIGH_MEMORY: u64 = 1 << 20;

/// Fills memory for a boot, and returns the kernel's entry point.
pub fn load(memory: &Memory, kernel: &mut File, initramfs: &[u8], options: &str, vcpus: u8) -> Result<u64, Error> {
    let loaded = Elf::load(memory, None, kernel, Some(GuestAddress(HIGH_MEMORY)));
    let loaded = loaded.map_err(|error| Error::Kernel(error.to_string()))?;
    let low_end = memory.iter().next().map_or(0, GuestMemoryRegion::len);
    let initramfs_at = low_end.saturating_sub(initramfs.len() as u64) & !0xfff;
    if initramfs_at < loaded.kernel_end {
        return Err("they do not fit; raise --memory").during("load the kernel and the agent");
    }

    let mut parameters = boot_params::default();
    let header = &mut parameters.hdr;
    (header.boot_flag, header.header, header.type_of_loader) = (0xaa55, u32::from_le_bytes(*b"HdrS"), 0xff);
    (header.cmd_line_ptr, header.cmdline_size) = (OPTIONS as u32, options.len() as u32);
    (header.ramdisk_image, header.ramdisk_size) = (initramfs_at as u32, initramfs.len() as u32);
    let above = memory.iter().skip(1).map(|region| (region.start_addr().0, region.len()));
    for (addr, size) in [(0, MP_TABLE), (HIGH_MEMORY, low_end - HIGH_MEMORY)].into_iter().chain(above) {
        parameters.e820_table[usize::from(parameters.e820_entries)] = boot_e820_entry { addr, size, r#type: 1 };
        parameters.e820_entries += 1;
    }

    let words = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let huge_pages: Vec<_> = (0..512).map(|index| index << 21 | 0x83).collect();
    let contents: [(u64, &[u8]); 8] = [
        (initramfs_at, initramfs),
        (PARAMETERS, parameters.as_slice()),
        (OPTIONS, options.as_bytes()),
        (MP_TABLE, &mp_table(vcpus)),
        (GDT, &words(&[0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff])),
        (PAGE_TABLES, &words(&[(PAGE_TABLES + 0x1000) | 3])),
        (PAGE_TABLES + 0x1000, &words(&[(PAGE_TABLES + 0x2000) | 3])),
        (PAGE_TABLES + 0x2000, &words(&huge_pages)),
    ];
    contents
        .iter()
        .try_for_each(|(at, bytes)| memory.write_slice(bytes, GuestAddress(*at)))
        .during("prepare the boot")?;
    Ok(loaded.kernel_load.0)
}

/// Puts the first vCPU in long mode at `entry`.
pub fn enter(vcpu: &VcpuFd, entry: u64) -> Result<(), Error> {
    let mut special = vcpu.get_sregs().during("read a vCPU")?;
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x18, type_: 3, db: 1, ..flat };
    special.cs = kvm_segment { selector: 0x10, type_: 11, l: 1, ..flat };
    (special.ds, special.es, special.fs, special.gs, special.ss) = (data, data, data, data, data);
    special.gdt = kvm_dtable { base: GDT, limit: 31, ..Default::default() };
    // Paging and protection with caches on; physical address extension; long mode enabled and active.
    (special.cr0, special.cr3, special.cr4, special.efer) = (0x8000_0031, PAGE_TABLES, 0x20, 0x500);
    vcpu.set_sregs(&special).during("set up a vCPU")?;
    let general = kvm_regs { rflags: 2, rip: entry, rsp: STACK, rsi: PARAMETERS, ..Default::default() };
    vcpu.set_regs(&general).during("set up a vCPU")
}

/// Lists the CPUs and wires each ISA interrupt to the same pin of the I/O APIC (MultiProcessor Specification 1.4).
fn mp_table(vcpus: u8) -> Vec<u8> {
    let io_apic = vcpus;
    let mut entries: Vec<Vec<u8>> = Vec::new();
    for id in 0..vcpus {
        let enabled_and_first = if id == 0 { 3 } else { 1 };
        entries.push([&[0, id, 0x14, enabled_and_first, 0, 6, 0, 0, 1, 2][..], &[0; 10]].concat());
    }
    entries.push(b"\x01\0ISA   ".into());
    entries.push([[2, io_apic, 0x11, 1], 0xfec0_0000_u32.to_le_bytes()].concat());
    entries.extend((0..16).map(|irq| vec![3, 0, 0, 0, 0, irq, io_apic, irq]));
    // LINT0 carries the PIC's interrupts, and LINT1 the NMI.
    entries.extend([vec![4, 3, 0, 0, 0, 0, 0, 0], vec![4, 1, 0, 0, 0, 0, 0xff, 1]]);
    let (count, entries) = (entries.len() as u16, entries.concat());
    let with_checksum = |at: usize, parts: &[&[u8]]| {
        let mut bytes = parts.concat();
        bytes[at] = bytes.iter().fold(0_u8, |sum, byte| sum.wrapping_sub(*byte));
        bytes
    };
    let pointer = with_checksum(10, &[b"_MP_", &(MP_TABLE as u32 + 16).to_le_bytes(), &[1, 4], &[0; 6]]);
    let (len, local_apic) = ((44 + entries.len() as u16).to_le_bytes(), 0xfee0_0000_u32.to_le_bytes());
    let names = b"BERTH   MICROVM     ";
    let table = with_checksum(
        7,
        &[b"PCMP", &len, &[4, 0], names, &[0; 6], &count.to_le_bytes(), &local_apic, &[0; 4], &entries],
    );
    [pointer, table].concat()
}
