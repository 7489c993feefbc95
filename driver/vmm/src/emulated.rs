//! The `emulated` engine: QEMU runs the CPU and the disks, and our vsock device joins it over vhost-user.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Command as Program, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::{Pid, getpid};
use vhost::vhost_user::{Listener, VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::{VhostUserBackendMut, VhostUserDaemon, VringMutex, VringT};
use virtio_queue::QueueT;
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic};
use vmm_sys_util::epoll::EventSet;

use crate::confine::{self, Profile};
use crate::control::{self, Command, Reply};
use crate::host::QEMU;
use crate::launch::{Wires, end, tie_to};
use crate::virtio::vsock::{GUEST_CID, Vsock};
use crate::virtio::{COMMON_FEATURES, QUEUE_SIZE};
use crate::{During, Error, Launch, Memory, Share};

/// Five-level paging only costs time, and QEMU 7.2 computes the wide AES instructions wrongly.
const QEMU_CPU: &str = "max,la57=off,vaes=off";
/// With a thread for each vCPU, a guest with several now and then panics under QEMU 7.2.
const QEMU_ACCELERATOR: &str = "tcg,thread=single,tb-size=256";
const QEMU_SANDBOX: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";
/// The event for the device's own sockets; lower numbers are the queues' and the daemon's.
const SOCKETS: u64 = 4;

pub fn spawn_qemu(
    launch: &Launch,
    options: &str,
    console: &File,
    vsock: &UnixStream,
    shares: &[UnixStream],
) -> Result<Pid, Error> {
    let mut initramfs = File::from(memfd_create(c"initramfs", MFdFlags::MFD_CLOEXEC).during("make the initramfs")?);
    initramfs.write_all(launch.initramfs).during("write the initramfs")?;
    let mut inherited = Vec::new();
    let mut pass = |fd: &dyn AsRawFd| {
        inherited.push(fd.as_raw_fd());
        fd.as_raw_fd()
    };
    let mib = launch.memory_bytes >> 20;
    let mut qemu = Program::new(QEMU);
    qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"])
        .args(["-M", "microvm,acpi=off,rtc=off,memory-backend=ram", "-accel", QEMU_ACCELERATOR])
        .args(["-cpu", QEMU_CPU, "-sandbox", QEMU_SANDBOX, "-global", "virtio-mmio.force-legacy=false"])
        .args(["-smp", &launch.vcpus.to_string(), "-m", &mib.to_string()])
        .args(["-object", &format!("memory-backend-memfd,id=ram,size={mib}M,share=on")])
        .args(["-kernel", &format!("/proc/self/fd/{}", pass(&launch.kernel))])
        .args(["-initrd", &format!("/proc/self/fd/{}", pass(&initramfs))])
        .args(["-append", &format!("{options} tsc_early_khz={}", tsc_khz())]);
    for (id, disk, mode) in [("image", &launch.image, "readonly=on"), ("disk", &launch.disk, "discard=unmap")] {
        let file = format!("file=/proc/self/fd/{},file.locking=off", pass(disk));
        qemu.args(["-drive", &format!("if=none,id={id},format=raw,werror=report,{file},{mode}")]);
        qemu.args(["-device", &format!("virtio-blk-device,drive={id}")]);
    }
    qemu.args(["-chardev", &format!("socket,id=vsock,fd={}", pass(vsock))]);
    qemu.args(["-device", "vhost-user-vsock-device,chardev=vsock"]);
    for (index, socket) in shares.iter().enumerate() {
        let tag = Share::tag(index);
        qemu.args(["-chardev", &format!("socket,id={tag},fd={}", pass(socket))]);
        qemu.args(["-device", &format!("vhost-user-fs-device,chardev={tag},tag={tag}")]);
    }
    let output = || console.try_clone().during("copy a pipe");
    qemu.stdin(Stdio::null()).stdout(output()?).stderr(output()?);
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
    let child = child.during("start qemu-system-x86_64 (install QEMU; `berth doctor` says how)")?;
    Ok(Pid::from_raw(child.id() as i32))
}

/// The emulated CPU counts at the host's rate, which the guest cannot measure well by itself.
fn tsc_khz() -> u128 {
    // SAFETY: every x86-64 CPU has the instruction.
    let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
    // Of several readings, the quickest is the one that was not interrupted.
    let sample = || {
        let readings = (0..8).map(|_| (ticks(), Instant::now(), ticks()));
        readings.min_by_key(|(before, _, after)| after.wrapping_sub(*before)).expect("there are readings")
    };
    let (first, start, _) = sample();
    std::thread::sleep(Duration::from_millis(4));
    let (last, stop, _) = sample();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (stop - start).as_nanos()
}

pub fn serve_vsock(listener: UnixListener, wires: Wires, agent_port: u32) -> Result<Infallible, Error> {
    let vsock = Vsock::new(agent_port, wires.agent).during("make the vsock device")?;
    vsock.wake_on(&wires.control, false).during("watch the control socket")?;
    let sockets = vsock.as_fd().as_raw_fd();
    confine::apply(Profile::Vmm)?;
    let memory = GuestMemoryAtomic::new(Memory::new());
    let backend = Arc::new(Mutex::new(Backend { vsock, control: wires.control, memory: memory.clone() }));
    let mut daemon = VhostUserDaemon::new("vsock".into(), backend, memory).during("start the vsock device")?;
    for handler in daemon.get_epoll_handlers() {
        handler.register_listener(sockets, EventSet::IN, SOCKETS).during("watch the vsock device")?;
    }
    daemon.start(&mut Listener::from(listener)).during("start the vsock device")?;
    let _ = daemon.wait();
    Err(Error::Cpu("QEMU has ended".into()))
}

struct Backend {
    vsock: Vsock,
    control: OwnedFd,
    memory: GuestMemoryAtomic<Memory>,
}

impl Backend {
    fn turn(&mut self, rx: &VringMutex, tx: &VringMutex) -> Result<(), Error> {
        let memory = self.memory.memory();
        loop {
            if self.vsock.wait(false).during("wait for sockets")? {
                self.obey()?;
            }
            let (mut rx, mut tx) = (rx.get_mut(), tx.get_mut());
            if !rx.get_queue().ready() || !tx.get_queue().ready() {
                return Ok(());
            }
            let turn = self.vsock.turn(&memory, rx.get_queue_mut(), tx.get_queue_mut())?;
            // The queues share one interrupt line.
            if turn.interrupt {
                rx.signal_used_queue().during("interrupt the guest")?;
            }
            if !turn.more {
                return Ok(());
            }
        }
    }

    fn obey(&mut self) -> Result<(), Error> {
        while let Some((command, mut files)) = control::next_command(&self.control)? {
            let reply = match command {
                Command::Connect(port) => {
                    files.pop().into_iter().for_each(|socket| self.vsock.connect(port, socket.into()));
                    continue;
                }
                Command::Counters => Reply::Counters(self.vsock.counters()),
                _ => Reply::Failed("the emulated engine cannot do that".into()),
            };
            control::send(&self.control, &reply, &[]).during("answer the keeper")?;
        }
        Ok(())
    }
}

impl VhostUserBackendMut for Backend {
    type Bitmap = ();
    type Vring = VringMutex;

    fn num_queues(&self) -> usize {
        2
    }

    fn max_queue_size(&self) -> usize {
        usize::from(QUEUE_SIZE) * 4
    }

    fn features(&self) -> u64 {
        COMMON_FEATURES | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits()
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        VhostUserProtocolFeatures::CONFIG
    }

    fn set_event_idx(&mut self, _: bool) {}

    fn get_config(&self, offset: u32, size: u32) -> Vec<u8> {
        GUEST_CID.to_le_bytes().into_iter().skip(offset as usize).take(size as usize).collect()
    }

    fn update_memory(&mut self, memory: GuestMemoryAtomic<Memory>) -> io::Result<()> {
        self.memory = memory;
        Ok(())
    }

    fn handle_event(&mut self, _: u16, _: EventSet, vrings: &[VringMutex], _: usize) -> io::Result<()> {
        self.turn(&vrings[0], &vrings[1]).or_else(|error| end(Some(self.control.as_fd()), &error))
    }
}
