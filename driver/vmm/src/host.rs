//! What this host offers a machine.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use linux_loader::elf::Elf64_Ehdr;
use vm_memory::ByteValued;

use crate::arch::host::{ELF_MACHINE, KERNEL_ENTRIES, has_virtualisation};
pub use crate::arch::qemu::PROGRAM as QEMU;
use crate::error::{During, Error};

#[derive(Debug, thiserror::Error)]
pub enum NoKvm {
    #[error("the CPU shows neither vmx nor svm")]
    NoVirtualisation,
    #[error("/dev/kvm does not open: {0}")]
    Device(std::io::Error),
}

impl NoKvm {
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::Device(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                "join the group that owns /dev/kvm (`sudo usermod -aG kvm $USER`) and log in again"
            }
            Self::Device(_) => "load kvm_intel or kvm_amd, or pass /dev/kvm into this container",
            Self::NoVirtualisation => "turn on virtualisation in the firmware, or nested virtualisation for this VM",
        }
    }
}

/// Whether KVM can boot Linux here. Some hosts have a `/dev/kvm` that opens and cannot.
pub fn kvm() -> Result<(), NoKvm> {
    if !has_virtualisation() {
        return Err(NoKvm::NoVirtualisation);
    }
    fs::OpenOptions::new().read(true).write(true).open("/dev/kvm").map(drop).map_err(NoKvm::Device)
}

/// Checks that `kernel` is a whole ELF file for this CPU, so that both engines refuse a bad one alike.
pub fn check_kernel(kernel: &File) -> Result<(), Error> {
    let refuse = |why: &str| Error::Kernel(why.into());
    let mut header = Elf64_Ehdr::default();
    kernel.read_exact_at(header.as_mut_slice(), 0).map_err(|_| refuse("it is too short"))?;
    if !header.e_ident.starts_with(b"\x7fELF") || header.e_machine != ELF_MACHINE {
        return Err(refuse("it is no x86-64 ELF file"));
    }
    // The section headers come last.
    let end = header.e_shoff.saturating_add(u64::from(header.e_shnum) * u64::from(header.e_shentsize));
    if kernel.metadata().during("read the kernel")?.len() < end {
        return Err(refuse("it is truncated"));
    }
    if !KERNEL_ENTRIES.contains(&header.e_entry) {
        return Err(refuse("it is no Linux kernel"));
    }
    Ok(())
}
