//! What this host offers a machine.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;

pub const QEMU: &str = "qemu-system-x86_64";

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
    use std::arch::x86_64::__cpuid;
    let (vmx, svm) = (__cpuid(1).ecx & (1 << 5) != 0, __cpuid(0x8000_0001).ecx & (1 << 2) != 0);
    if !vmx && !svm {
        return Err(NoKvm::NoVirtualisation);
    }
    fs::OpenOptions::new().read(true).write(true).open("/dev/kvm").map(drop).map_err(NoKvm::Device)
}

/// A figure in KiB from a file under `/proc`, in bytes.
pub fn proc_bytes(path: &str, key: &str) -> Option<u64> {
    let lines = BufReader::new(File::open(path).ok()?).lines().map_while(Result::ok);
    let mut values = lines.filter_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse::<u64>().ok());
    values.next().map(|kib| kib << 10)
}

/// Checks that `kernel` is a whole x86-64 ELF file, so that both engines refuse a bad one alike.
pub fn check_kernel(kernel: &File) -> Result<(), crate::Error> {
    use linux_loader::elf::{EM_X86_64, Elf64_Ehdr};
    use vm_memory::ByteValued;
    let refuse = |why: &str| crate::Error::Kernel(why.into());
    let mut header = Elf64_Ehdr::default();
    kernel.read_exact_at(header.as_mut_slice(), 0).map_err(|_| refuse("it is too short"))?;
    if !header.e_ident.starts_with(b"\x7fELF") || u32::from(header.e_machine) != u32::from(EM_X86_64) {
        return Err(refuse("it is no x86-64 ELF file"));
    }
    // The section headers come last.
    let end = header.e_shoff.saturating_add(u64::from(header.e_shnum) * u64::from(header.e_shentsize));
    if kernel.metadata().is_ok_and(|file| file.len() < end) {
        return Err(refuse("it is truncated"));
    }
    if header.e_entry < 1 << 20 || header.e_entry >= 1 << 30 {
        return Err(refuse("it is no Linux kernel"));
    }
    Ok(())
}
