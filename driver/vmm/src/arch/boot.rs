//! Direct boot by Linux's 64-bit protocol: the kernel, its parameters, and a first vCPU in long mode.

use std::fs::File;

use kvm_bindings::{kvm_dtable, kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use linux_loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{Elf, KernelLoader};
use vm_memory::{ByteValued, Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};
use zerocopy::IntoBytes;

use super::layout::{BOOT_PARAMETERS, BOOT_STACK, COMMAND_LINE, GDT, HIGH_MEMORY, MP_TABLE, PAGE, PAGE_TABLES};
use super::{kaslr, mp_table};
use crate::error::{During, Error};

const E820_RAM: u32 = 1;
const UNKNOWN_LOADER: u8 = 0xff;
const KASLR_FLAG: u8 = 2;

/// Two unused descriptors, then flat 64-bit code and data.
const DESCRIPTORS: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];
const CODE_SELECTOR: u16 = 0x10;
const DATA_SELECTOR: u16 = 0x18;

// Flags of a page table's entry.
const PRESENT_AND_WRITABLE: u64 = 0x3;
const HUGE: u64 = 0x80;

/// Paging and protection, with caches on.
const CR0: u64 = 0x8000_0031;
const CR4_PAE: u64 = 0x20;
/// Long mode is enabled and active.
const EFER: u64 = 0x500;

/// Fills memory for a boot, and returns the kernel's entry point.
pub fn load(
    memory: &GuestMemoryMmap,
    kernel: &mut File,
    initramfs: &[u8],
    options: &str,
    vcpus: u8,
) -> Result<u64, Error> {
    let loaded = Elf::load(memory, None, kernel, Some(GuestAddress(HIGH_MEMORY)));
    let loaded = loaded.map_err(|error| Error::Kernel(error.to_string()))?;
    let low_end = memory.iter().next().map_or(0, GuestMemoryRegion::len);
    let initramfs_at = low_end.saturating_sub(initramfs.len() as u64) / PAGE as u64 * PAGE as u64;
    if initramfs_at < loaded.kernel_end {
        return Err("they do not fit; raise --memory").during("load the kernel and the agent");
    }

    kaslr::randomize(memory, kernel, loaded.kernel_end)?;

    let mut parameters = boot_params::default();
    parameters.hdr.boot_flag = 0xaa55;
    parameters.hdr.header = u32::from_le_bytes(*b"HdrS");
    parameters.hdr.type_of_loader = UNKNOWN_LOADER;
    // The kernel then gives its heaps random addresses.
    parameters.hdr.loadflags = KASLR_FLAG;
    parameters.hdr.cmd_line_ptr = COMMAND_LINE as u32;
    parameters.hdr.cmdline_size = options.len() as u32;
    parameters.hdr.ramdisk_image = initramfs_at as u32;
    parameters.hdr.ramdisk_size = initramfs.len() as u32;
    let above_the_gap = memory.iter().skip(1).map(|region| (region.start_addr().0, region.len()));
    for (addr, size) in [(0, MP_TABLE), (HIGH_MEMORY, low_end - HIGH_MEMORY)].into_iter().chain(above_the_gap) {
        parameters.e820_table[usize::from(parameters.e820_entries)] = boot_e820_entry { addr, size, r#type: E820_RAM };
        parameters.e820_entries += 1;
    }

    let write = |address, bytes: &[u8]| memory.write_slice(bytes, GuestAddress(address)).during("prepare the boot");
    write(initramfs_at, initramfs)?;
    write(BOOT_PARAMETERS, parameters.as_slice())?;
    write(COMMAND_LINE, options.as_bytes())?;
    write(MP_TABLE, &mp_table::build(vcpus))?;
    write(GDT, DESCRIPTORS.as_bytes())?;
    write(PAGE_TABLES, page_tables().as_bytes())?;
    Ok(loaded.kernel_load.0)
}

/// The three levels that map the first GiB onto itself, in pages of 2 MiB.
fn page_tables() -> [[u64; 512]; 3] {
    let mut tables = [[0; 512]; 3];
    tables[0][0] = (PAGE_TABLES + PAGE as u64) | PRESENT_AND_WRITABLE;
    tables[1][0] = (PAGE_TABLES + 2 * PAGE as u64) | PRESENT_AND_WRITABLE;
    tables[2] = std::array::from_fn(|index| (index as u64) << 21 | HUGE | PRESENT_AND_WRITABLE);
    tables
}

/// Puts the first vCPU in long mode at `entry`.
pub fn enter(vcpu: &VcpuFd, entry: u64) -> Result<(), Error> {
    let mut special = vcpu.get_sregs().during("read a vCPU")?;
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    special.cs = kvm_segment { selector: CODE_SELECTOR, type_: 11, l: 1, ..flat };
    for segment in [&mut special.ds, &mut special.es, &mut special.fs, &mut special.gs, &mut special.ss] {
        *segment = kvm_segment { selector: DATA_SELECTOR, type_: 3, db: 1, ..flat };
    }
    special.gdt = kvm_dtable { base: GDT, limit: size_of_val(&DESCRIPTORS) as u16 - 1, ..Default::default() };
    special.cr0 = CR0;
    special.cr3 = PAGE_TABLES;
    special.cr4 = CR4_PAE;
    special.efer = EFER;
    vcpu.set_sregs(&special).during("set up a vCPU")?;
    let general = kvm_regs { rflags: 2, rip: entry, rsp: BOOT_STACK, rsi: BOOT_PARAMETERS, ..Default::default() };
    vcpu.set_regs(&general).during("set up a vCPU")
}
