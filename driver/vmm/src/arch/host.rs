//! What an x86-64 host offers, and what it can boot.

use std::arch::x86_64::__cpuid;
use std::ops::Range;

use seccompiler::TargetArch;

pub const ELF_MACHINE: u16 = libc::EM_X86_64;
/// Where a kernel's entry point must be for the boot's page tables to reach it.
pub const KERNEL_ENTRIES: Range<u64> = 1 << 20..1 << 30;

pub const SECCOMP_ARCH: TargetArch = TargetArch::x86_64;
/// The same, as a filter reads it.
pub const AUDIT_ARCH: u32 = 0xc000_003e;
/// System calls that the C library makes here, and that newer architectures lack.
pub const OLD_SYSTEM_CALLS: &[libc::c_long] = &[libc::SYS_epoll_wait, libc::SYS_poll];

/// Whether the CPU shows VMX or SVM.
pub fn has_virtualisation() -> bool {
    let vmx = __cpuid(1).ecx & (1 << 5) != 0;
    let svm = __cpuid(0x8000_0001).ecx & (1 << 2) != 0;
    vmx || svm
}

/// Whether this host is itself a virtual machine.
pub fn is_virtual() -> bool {
    __cpuid(1).ecx & (1 << 31) != 0
}
