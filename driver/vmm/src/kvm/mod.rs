//! The `kvm` engine: builds the machine, then serves the vsock device and the keeper on this thread.
//!
//! Each vCPU has a thread, and the disks and the balloon share one, so a slow flush delays no channel.

mod boot;
mod bus;
mod cpu;
mod memory;
mod mmio;
pub mod snapshot;
mod vcpu;
mod vhost_fs;

use std::convert::Infallible;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use kvm_bindings::{KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, kvm_clock_data, kvm_irqchip};
use kvm_ioctls::{Kvm, VmFd};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use vmm_sys_util::eventfd::EventFd;

use self::bus::Bus;
use self::memory::Ram;
use self::snapshot::{SnapshotError, SnapshotFiles, State};
use self::vcpu::Vcpus;
use self::vhost_fs::VhostFs;
use crate::confine::{self, Profile};
use crate::control::{self, Command, Counters, Reply};
use crate::launch::{Wires, end};
use crate::virtio::balloon;
use crate::virtio::block::Block;
use crate::virtio::vsock::Vsock;
use crate::{During, Error, Launch};

/// Positions on the bus. Shared folders follow.
const IMAGE: usize = 0;
const DISK: usize = 1;
const VSOCK: usize = 2;
const BALLOON: usize = 3;

struct Machine {
    vm: VmFd,
    ram: Ram,
    bus: Arc<Bus>,
    vcpus: Vcpus,
    vsock: Vsock,
    storage: Arc<Storage>,
    control: Arc<OwnedFd>,
    cpu_model: Vec<u32>,
    paused: bool,
}

pub(crate) fn run(
    mut launch: Launch,
    options: &str,
    wires: Wires,
    shares: Vec<UnixStream>,
) -> Result<Infallible, Error> {
    let kvm = Kvm::new().during("open /dev/kvm")?;
    let cpuid = cpu::supported(&kvm)?;
    let cpu_model = cpu::model(&cpuid);
    let vm = kvm.create_vm().during("create a VM")?;
    vm.set_tss_address(memory::TSS).during("place the TSS")?;
    let mut ram = Ram::new(launch.memory_bytes, !shares.is_empty())?;
    if let Some(snapshot) = &launch.snapshot {
        snapshot.check_fit(&cpu_model, launch.vcpus, launch.memory_bytes)?;
        ram.map_snapshot(&snapshot.memory, &snapshot.state.extents)?;
    }
    ram.register(&vm)?;
    let registers = bus::map_registers(&vm)?;
    vm.create_irq_chip().during("create the interrupt controllers")?;

    let image = Block::new(launch.image, true).during("open the image")?;
    let disk = Block::new(launch.disk, false).during("open the disk")?;
    let shares = shares.into_iter().map(VhostFs::new).collect::<Result<Vec<_>, _>>()?;
    let identities = vec![image.identity(), disk.identity(), Vsock::identity(), balloon::identity()];
    let bus = Arc::new(Bus::new(&vm, &ram.guest, registers, identities, shares, wires.console)?);
    let mut vsock = Vsock::new(launch.agent_port, wires.agent).during("make the vsock device")?;
    vsock.wake_on(&wires.control, false).during("watch the control socket")?;
    vsock.wake_on(borrow(&bus.device(VSOCK).kicks[0]), true).during("watch a queue")?;

    let fds = (0..launch.vcpus).map(|id| cpu::create(&vm, &cpuid, id, launch.vcpus)).collect::<Result<Vec<_>, _>>()?;
    if let Some(snapshot) = launch.snapshot.take() {
        let state = snapshot.state;
        fds.iter().zip(&state.cpus).try_for_each(|(fd, saved)| cpu::restore(fd, saved))?;
        state.irqchips.iter().try_for_each(|chip| vm.set_irqchip(chip)).during("restore the interrupt controllers")?;
        vm.set_clock(&kvm_clock_data { clock: state.clock, ..Default::default() }).during("restore the clock")?;
        bus.restore(&state.bus)?;
        vsock.restore(&state.vsock);
    } else {
        let options = format!("{options}{}", bus.kernel_options());
        let entry = boot::load(&ram.guest, &mut launch.kernel, launch.initramfs, &options, launch.vcpus)?;
        boot::enter(&fds[0], entry)?;
    }
    drop((kvm, launch.kernel));

    let storage = Arc::new(Storage { bus: bus.clone(), image, disk, shared_memory: ram.is_shared() });
    confine::apply(Profile::Vmm)?;
    let control = Arc::new(wires.control);
    let (worker, report) = (storage.clone(), control.clone());
    let serve_storage = move || {
        let Err(error) = worker.serve();
        end(Some(report.as_fd()), &error)
    };
    std::thread::Builder::new().name("storage".into()).spawn(serve_storage).during("start a thread")?;
    let vcpus = Vcpus::start(fds, &bus, &control)?;
    Machine { vm, ram, bus, vcpus, vsock, storage, control, cpu_model, paused: false }.serve()
}

fn borrow(event: &EventFd) -> BorrowedFd<'_> {
    // SAFETY: `event` owns the descriptor for as long as the borrow lasts.
    unsafe { BorrowedFd::borrow_raw(event.as_raw_fd()) }
}

impl Machine {
    fn serve(mut self) -> Result<Infallible, Error> {
        loop {
            let mut more = false;
            if !self.paused {
                self.bus.device(VSOCK).serve(|memory, queues| {
                    let [rx, tx, ..] = queues else { return Ok(false) };
                    let turn = self.vsock.turn(memory, rx, tx)?;
                    more = turn.more;
                    Ok(turn.interrupt)
                })?;
            }
            if self.vsock.wait(!more).during("wait for sockets")? {
                while let Some((command, files)) = control::next_command(&*self.control)? {
                    if let Some(reply) = self.obey(command, files) {
                        control::send(&*self.control, &reply, &[]).during("answer the keeper")?;
                    }
                }
            }
        }
    }

    fn obey(&mut self, command: Command, mut files: Vec<OwnedFd>) -> Option<Reply> {
        Some(match command {
            Command::Connect(port) => {
                self.vsock.connect(port, files.pop()?.into());
                return None;
            }
            Command::Pause | Command::Resume => {
                self.paused = command == Command::Pause;
                self.vcpus.set_paused(self.paused);
                Reply::Done
            }
            Command::Counters => Reply::Counters(Counters { exits: self.vcpus.exits(), ..self.vsock.counters() }),
            Command::Snapshot => match <[OwnedFd; 2]>::try_from(files).map(|files| files.map(File::from)) {
                Ok([state, memory]) if self.paused => self
                    .save(&SnapshotFiles { state, memory })
                    .map_or_else(|error| Reply::Failed(error.to_string()), |()| Reply::Done),
                _ => Reply::Failed("a snapshot needs a paused machine and two files".into()),
            },
        })
    }

    fn save(&self, files: &SnapshotFiles) -> Result<(), Error> {
        // With the vCPUs still, one more turn leaves no request half done.
        self.storage.turn(|_| true)?;
        let mut irqchips = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC]
            .map(|chip_id| kvm_irqchip { chip_id, ..Default::default() });
        irqchips.iter_mut().try_for_each(|chip| self.vm.get_irqchip(chip)).during("save the interrupt controllers")?;
        let state = State {
            cpu_model: self.cpu_model.clone(),
            memory_bytes: self.ram.bytes,
            cpus: self.vcpus.save()?,
            irqchips,
            clock: self.vm.get_clock().during("save the clock")?.clock,
            bus: self.bus.save(),
            vsock: self.vsock.save(),
            extents: self.ram.save(&files.memory).map_err(SnapshotError::Io)?,
        };
        Ok(state.write(&files.state)?)
    }
}

/// The devices whose work may block.
struct Storage {
    bus: Arc<Bus>,
    image: Block,
    disk: Block,
    shared_memory: bool,
}

impl Storage {
    fn serve(&self) -> Result<Infallible, Error> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).during("watch the queues")?;
        for position in [IMAGE, DISK, BALLOON] {
            let event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, position as u64);
            epoll.add(borrow(&self.bus.device(position).kicks[0]), event).during("watch a queue")?;
        }
        self.turn(|_| true)?;
        loop {
            let mut events = [EpollEvent::empty(); 3];
            let count = match epoll.wait(&mut events, EpollTimeout::NONE) {
                Err(nix::Error::EINTR) => continue,
                count => count.during("wait for the queues")?,
            };
            self.turn(|position| events[..count].iter().any(|event| event.data() == position as u64))?;
        }
    }

    fn turn(&self, kicked: impl Fn(usize) -> bool) -> Result<(), Error> {
        for position in [IMAGE, DISK, BALLOON].into_iter().filter(|position| kicked(*position)) {
            self.bus.device(position).serve(|memory, queues| match position {
                IMAGE => self.image.turn(memory, &mut queues[0]),
                DISK => self.disk.turn(memory, &mut queues[0]),
                _ => balloon::turn(memory, &mut queues[balloon::REPORTING_QUEUE], self.shared_memory),
            })?;
        }
        Ok(())
    }
}
