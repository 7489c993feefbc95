//! Starts QEMU with descriptors in place of paths.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use berth_protocol::shares::TAG;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::{Pid, getpid};
use tracing::debug;

use crate::arch;
use crate::config::{self, Config};
use crate::error::{During, Error};
use crate::process::tie_to;
use crate::virtio::block::Extent;
use crate::virtio::fs;

/// With a thread for each vCPU, a guest with several now and then panics under QEMU 7.2.
const QEMU_ACCELERATOR: &str = "tcg,thread=single,tb-size=256";
const QEMU_SANDBOX: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";

/// QEMU's ends of its connections.
pub struct Sockets {
    pub monitor: UnixStream,
    pub vsock: UnixStream,
    pub shares: Option<UnixStream>,
}

pub fn spawn(config: &Config, console: &File, sockets: Sockets) -> Result<Pid, Error> {
    let initramfs = in_memory(config.initramfs).during("write the initramfs")?;
    let descriptor = in_memory(describe(&config.image).as_bytes()).during("describe the image's disk")?;
    let mut inherited: Vec<_> = config.image.iter().map(|extent| extent.file.as_raw_fd()).collect();
    let mut pass = |fd: &dyn AsRawFd| {
        inherited.push(fd.as_raw_fd());
        fd.as_raw_fd()
    };
    let mib = config.memory_bytes >> 20;
    let mut qemu = Command::new(arch::qemu::PROGRAM);
    qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"])
        .args(["-M", &format!("{},memory-backend=ram", arch::qemu::MACHINE), "-accel", QEMU_ACCELERATOR])
        .args(["-cpu", arch::qemu::CPU, "-sandbox", QEMU_SANDBOX, "-global", "virtio-mmio.force-legacy=false"])
        .args(["-smp", &config.vcpus.to_string(), "-m", &mib.to_string()])
        .args(["-object", &format!("memory-backend-memfd,id=ram,size={mib}M,share=on")])
        .args(["-kernel", &format!("/proc/self/fd/{}", pass(&config.kernel))])
        .args(["-initrd", &format!("/proc/self/fd/{}", pass(&initramfs))])
        .args(["-append", &format!("{} {}", config::kernel_options(), arch::qemu::kernel_options())]);
    let image = match &config.image[..] {
        [whole] => (&whole.file, "raw", true),
        _ => (&descriptor, "vmdk", true),
    };
    let volumes = config.volumes.iter().map(|volume| (&volume.file, "raw", volume.read_only));
    for (index, (disk, format, read_only)) in
        [image, (&config.disk, "raw", false)].into_iter().chain(volumes).enumerate()
    {
        // After a write has failed, the monitor's listener decides whether the machine waits for room or ends.
        let mode = if read_only { "readonly=on" } else { "discard=unmap,werror=stop" };
        let id = format!("disk{index}");
        let file = format!("file=/proc/self/fd/{},file.locking=off", pass(disk));
        qemu.args(["-drive", &format!("if=none,id={id},format={format},{file},{mode}")]);
        qemu.args(["-device", &format!("virtio-blk-device,drive={id},event_idx=off")]);
    }
    qemu.args(["-chardev", &format!("socket,id=monitor,fd={}", pass(&sockets.monitor))]);
    qemu.args(["-mon", "chardev=monitor,mode=control"]);
    qemu.args(["-chardev", &format!("socket,id=vsock,fd={}", pass(&sockets.vsock))]);
    qemu.args(["-device", "vhost-user-vsock-device,chardev=vsock"]);
    if let Some(socket) = &sockets.shares {
        qemu.args(["-chardev", &format!("socket,id=shares,fd={}", pass(socket))]);
        qemu.args(["-device", &format!("vhost-user-fs-device,chardev=shares,tag={TAG},queue-size={}", fs::QUEUE_SIZE)]);
    }
    let output = || console.try_clone().during("copy a pipe");
    qemu.stdin(Stdio::null()).stdout(output()?).stderr(output()?);
    debug!(?qemu, "starting QEMU");
    let parent = getpid();
    let prepare = move || {
        for fd in &inherited {
            // SAFETY: the parent holds each of these open until `spawn` has returned.
            fcntl(unsafe { BorrowedFd::borrow_raw(*fd) }, FcntlArg::F_SETFD(FdFlag::empty()))?;
        }
        Ok(tie_to(parent)?)
    };
    // SAFETY: `prepare` makes system calls and allocates nothing.
    let child = unsafe { qemu.pre_exec(prepare) }.spawn();
    let child = child.during("start QEMU, which a host without KVM needs (install the package qemu-system-x86)")?;
    Ok(Pid::from_raw(child.id() as i32))
}

fn in_memory(bytes: &[u8]) -> std::io::Result<File> {
    let mut file = File::from(memfd_create(c"berth", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(bytes).map(|()| file)
}

/// A VMDK descriptor, which is how QEMU takes one disk in several files.
fn describe(extents: &[Extent]) -> String {
    const SECTOR: u64 = 512;
    let line = |Extent { file, bytes }: &Extent| {
        let sectors = (bytes.end - bytes.start) / SECTOR;
        format!("RW {sectors} FLAT \"/proc/self/fd/{}\" {}\n", file.as_raw_fd(), bytes.start / SECTOR)
    };
    let lines: String = extents.iter().map(line).collect();
    format!("version=1\nCID=fffffffe\nparentCID=ffffffff\ncreateType=\"monolithicFlat\"\n{lines}")
}
