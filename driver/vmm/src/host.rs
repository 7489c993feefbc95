//! What this host offers a machine.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use std::path::Path;

use linux_loader::elf::Elf64_Ehdr;
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use vm_memory::ByteValued;

use crate::arch::host::{ELF_MACHINE, KERNEL_ENTRIES, has_virtualisation, is_virtual};
pub use crate::arch::qemu::PROGRAM as QEMU;
use crate::error::{During, Error};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoKvm {
    #[error("the CPU shows neither vmx nor svm")]
    TurnedOff,
    #[error("the CPU of this virtual machine shows neither vmx nor svm")]
    NotNested,
    #[error("KVM's module is not loaded")]
    NoModule,
    #[error("KVM is loaded, but /dev/kvm is missing or barred here")]
    NotPassedIn,
    #[error("this user may not open /dev/kvm")]
    NotInGroup,
    #[error("/dev/kvm does not open: {0}")]
    Device(Errno),
}

impl NoKvm {
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::TurnedOff => "turn on virtualisation in the firmware",
            Self::NotNested => "turn on nested virtualisation for it, or choose a kind of instance that has that",
            Self::NoModule => "run `sudo modprobe kvm_intel` or `sudo modprobe kvm_amd`",
            Self::NotPassedIn => "give this container or service the device, as with `docker run --device /dev/kvm`",
            Self::NotInGroup => "join the group that owns /dev/kvm (`sudo usermod -aG kvm $USER`) and log in again",
            Self::Device(_) => "see what `dmesg` says of kvm",
        }
    }
}

/// What tells why KVM cannot be used.
#[derive(Debug, Clone, Copy)]
struct Signs {
    is_virtual: bool,
    /// Linux takes the flag away if the firmware has turned it off, where CPUID still shows it.
    has_flag: bool,
    has_module: bool,
}

impl Signs {
    fn read() -> Self {
        let flags = fs::read_to_string("/proc/cpuinfo");
        Self {
            is_virtual: is_virtual(),
            has_flag: has_virtualisation()
                && flags.map_or(true, |flags| flags.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")),
            has_module: Path::new("/sys/class/misc/kvm").exists(),
        }
    }

    fn explain(self, errno: Errno) -> NoKvm {
        match errno {
            _ if !self.has_flag && self.is_virtual => NoKvm::NotNested,
            _ if !self.has_flag => NoKvm::TurnedOff,
            Errno::EACCES => NoKvm::NotInGroup,
            Errno::ENOENT | Errno::ENODEV | Errno::ENXIO if !self.has_module => NoKvm::NoModule,
            Errno::ENOENT | Errno::EPERM => NoKvm::NotPassedIn,
            other => NoKvm::Device(other),
        }
    }
}

/// Whether KVM can boot Linux here. Some hosts have a `/dev/kvm` that opens and cannot.
pub fn kvm() -> Result<(), NoKvm> {
    if !has_virtualisation() {
        return Err(if is_virtual() { NoKvm::NotNested } else { NoKvm::TurnedOff });
    }
    open("/dev/kvm", OFlag::O_RDWR | OFlag::O_CLOEXEC, Mode::empty())
        .map(drop)
        .map_err(|errno| Signs::read().explain(errno))
}

fn elf_header(kernel: &File) -> Result<Elf64_Ehdr, Error> {
    let mut header = Elf64_Ehdr::default();
    kernel.read_exact_at(header.as_mut_slice(), 0).map_err(|_| Error::Kernel("it is too short".into()))?;
    Ok(header)
}

/// Where its section headers end, which come last.
pub(crate) fn end_of_elf(kernel: &File) -> Result<u64, Error> {
    let header = elf_header(kernel)?;
    Ok(header.e_shoff.saturating_add(u64::from(header.e_shnum) * u64::from(header.e_shentsize)))
}

/// Checks that `kernel` is a whole ELF file for this CPU, so that both engines refuse a bad one alike.
pub fn check_kernel(kernel: &File) -> Result<(), Error> {
    let refuse = |why: &str| Error::Kernel(why.into());
    let header = elf_header(kernel)?;
    if !header.e_ident.starts_with(b"\x7fELF") || header.e_machine != ELF_MACHINE {
        return Err(refuse("it is no x86-64 ELF file"));
    }
    if kernel.metadata().during("read the kernel")?.len() < end_of_elf(kernel)? {
        return Err(refuse("it is truncated"));
    }
    if !KERNEL_ENTRIES.contains(&header.e_entry) {
        return Err(refuse("it is no Linux kernel"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_firmware_is_blamed_only_where_nothing_else_can_be() {
        for (is_virtual, has_flag, has_module, errno, why) in [
            (false, false, false, Errno::ENOENT, NoKvm::TurnedOff),
            (true, false, false, Errno::ENOENT, NoKvm::NotNested),
            (true, true, false, Errno::ENOENT, NoKvm::NoModule),
            (false, true, true, Errno::ENOENT, NoKvm::NotPassedIn),
            (false, true, true, Errno::EPERM, NoKvm::NotPassedIn),
            (false, true, true, Errno::EACCES, NoKvm::NotInGroup),
        ] {
            assert_eq!(Signs { is_virtual, has_flag, has_module }.explain(errno), why);
        }
    }
}
