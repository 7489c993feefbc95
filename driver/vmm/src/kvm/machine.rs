//! Builds the machine, then serves the vsock device and the keeper on the calling thread.

use std::convert::Infallible;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use berth_protocol::TEMPLATE_OPTION;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use tracing::{debug, info};

use super::bus::{self, Bus};
use super::devices::{Devices, Disks};
use super::memory::Ram;
use super::mmio::Transport;
use super::snapshot::{SnapshotFiles, State};
use super::vcpu::Vcpus;
use super::worker::Worker;
use crate::arch::cpu::{self, Model};
use crate::arch::{KVM_KERNEL_OPTIONS, boot, platform};
use crate::config::{self, Config};
use crate::confine::{self, Profile};
use crate::control::{self, Command, Counters, Reply, Wires};
use crate::error::{During, Error, SnapshotError};
use crate::process::end;
use crate::virtio::vsock::Vsock;

struct Machine {
    vm: Arc<VmFd>,
    ram: Ram,
    bus: Arc<Bus>,
    vcpus: Vcpus,
    vsock: Vsock,
    vsock_transport: Arc<Transport>,
    volume_transports: Vec<Arc<Transport>>,
    /// Those of the disks and the balloon.
    workers: Vec<Arc<Worker>>,
    control: Arc<OwnedFd>,
    cpu_words: Vec<u32>,
    model: Model,
    paused: bool,
}

pub fn run(mut config: Config, wires: Wires, file_server: Option<UnixStream>) -> Result<Infallible, Error> {
    let kvm = Kvm::new().during("open /dev/kvm")?;
    let offered = cpu::offered(&kvm)?;
    let model = match &config.snapshot {
        Some(snapshot) => snapshot.model(&offered)?,
        None => Model { cpuid: offered.for_boot(), is_of_release: false },
    };
    let vm = Arc::new(platform::create_vm(&kvm)?);
    if !model.is_of_release {
        platform::remove_counters(&vm)?;
    }
    let mut ram = Ram::new(config.memory_bytes)?;
    if let Some(snapshot) = &config.snapshot {
        snapshot.check_shape(config.vcpus, config.memory_bytes)?;
        ram.map_snapshot(&snapshot.memory, &snapshot.state.extents)?;
        if let Err(error) = ram.copy_ahead(&snapshot.working_set) {
            debug!(%error, "the guest's pages are copied only as it writes them");
        }
    }
    // Adding memory is much quicker while there are no interrupt controllers.
    ram.register(&vm)?;
    let registers = bus::map_registers(&vm)?;
    platform::create_interrupt_controllers(&vm)?;

    let mut bus = Bus::new(&vm, ram.guest.clone(), registers, wires.console)?;
    let mut vsock = Vsock::new(config.agent_port, wires.agent).during("make the vsock device")?;
    let control = Arc::new(wires.control);
    let disks = Disks { image: config.image, own: config.disk, volumes: config.volumes };
    let Devices { vsock_transport, volume_transports, storage, shares } =
        Devices::plug(&vm, &mut bus, &vsock, disks, file_server, &control)?;
    volume_transports.iter().for_each(|transport| transport.set_visible(!config.is_for_template));
    vsock.wake_on(&*control, false).during("watch the control socket")?;
    vsock.wake_on(vsock_transport.kick_fd(), true).during("watch a queue")?;

    let fds = (0..config.vcpus).map(|id| cpu::create(&vm, &model, id, config.vcpus)).collect::<Result<Vec<_>, _>>()?;
    match config.snapshot.take() {
        Some(snapshot) => restore(&snapshot.state, &model, &vm, &fds, &bus, &mut vsock)?,
        None => {
            let mut options = config::kernel_options() + KVM_KERNEL_OPTIONS + &bus.kernel_options();
            if config.is_for_template {
                options = format!("{options} {TEMPLATE_OPTION}");
            }
            let entry = boot::load(&ram.guest, &mut config.kernel, config.initramfs, &options, config.vcpus)?;
            boot::enter(&fds[0], entry)?;
        }
    }
    drop(kvm);
    drop(config.kernel);
    confine::apply(Profile::Vmm)?;

    let bus = Arc::new(bus);
    let workers = storage.into_iter().map(|worker| start_worker("storage", worker, control.clone()));
    let workers = workers.collect::<Result<_, _>>()?;
    if let Some(worker) = shares {
        start_worker("shares", worker, control.clone())?;
    }
    let vcpus = Vcpus::start(fds, &bus, &control)?;
    info!(vcpus = config.vcpus, memory_mib = config.memory_bytes >> 20, "the guest is running on KVM");
    Machine {
        vm,
        ram,
        bus,
        vcpus,
        vsock,
        vsock_transport,
        volume_transports,
        workers,
        control,
        cpu_words: offered.released_words(),
        model,
        paused: false,
    }
    .serve()
}

fn restore(
    state: &State,
    model: &Model,
    vm: &VmFd,
    vcpus: &[VcpuFd],
    bus: &Bus,
    vsock: &mut Vsock,
) -> Result<(), Error> {
    for (vcpu, saved) in vcpus.iter().zip(&state.cpus) {
        cpu::restore_rate(vm, vcpu, saved, model)?;
    }
    if let (Some(first), Some(saved)) = (vcpus.first(), state.cpus.first()) {
        cpu::unsettle_counter(first, saved)?;
    }
    for (vcpu, saved) in vcpus.iter().zip(&state.cpus) {
        cpu::restore(vcpu, saved)?;
    }
    platform::restore(vm, &state.platform)?;
    bus.restore(&state.bus)?;
    vsock.restore(&state.vsock);
    Ok(())
}

fn start_worker(name: &str, worker: Worker, control: Arc<OwnedFd>) -> Result<Arc<Worker>, Error> {
    let worker = Arc::new(worker);
    let on_thread = worker.clone();
    let run = move || {
        let Err(error) = on_thread.run();
        end(Some(control.as_fd()), &error)
    };
    std::thread::Builder::new().name(name.into()).spawn(run).during("start a thread")?;
    Ok(worker)
}

impl Machine {
    fn serve(mut self) -> Result<Infallible, Error> {
        loop {
            let more = !self.paused && self.vsock_transport.serve(&mut self.vsock)?.more;
            if self.vsock.wait(!more).during("wait for sockets")? {
                self.obey_keeper()?;
            }
        }
    }

    fn obey_keeper(&mut self) -> Result<(), Error> {
        while let Some((command, files)) = control::next_command(&*self.control)? {
            debug!(?command);
            let reply = match command {
                Command::Connect(port) => {
                    self.vsock.connect_passed(port, files);
                    continue;
                }
                Command::Pause | Command::Resume => {
                    self.paused = command == Command::Pause;
                    self.vcpus.set_paused(self.paused)?;
                    Reply::Done
                }
                Command::Counters => Reply::Counters(Counters { exits: self.vcpus.exits(), ..self.vsock.counters() }),
                Command::RetryDisk => {
                    self.workers.iter().try_for_each(|worker| worker.retry()).map(|()| Reply::Done)?
                }
                Command::SaveWorkingSet => match self.save_working_set(files) {
                    Ok(()) => Reply::Done,
                    Err(error) => Reply::failed(&error),
                },
                Command::ShowVolumes => {
                    self.volume_transports.iter().for_each(|transport| transport.set_visible(true));
                    Reply::Done
                }
                Command::CloseDisks => {
                    self.workers.iter().for_each(|worker| worker.close());
                    Reply::Done
                }
                Command::EndIfHalted => self.end_if_halted().map(|()| Reply::Done)?,
                Command::Snapshot => self.take_snapshot(files)?,
            };
            control::send(&*self.control, &reply, &[]).during("answer the keeper")?;
        }
        Ok(())
    }

    fn end_if_halted(&self) -> Result<(), Error> {
        self.vcpus.set_paused(true)?;
        if self.vcpus.are_halted()? {
            self.bus.serial.flush();
            return Err(Error::Halted);
        }
        self.vcpus.set_paused(self.paused)
    }

    fn save_working_set(&self, mut files: Vec<OwnedFd>) -> Result<(), Error> {
        let file = files.pop().ok_or("that needs a file").during("save the working set")?;
        self.ram.working_set().and_then(|pages| pages.write(&file.into())).during("save the working set")
    }

    /// A device's failure, such as a flush's, ends the machine here as at any other time. The snapshot's own does not.
    fn take_snapshot(&self, files: Vec<OwnedFd>) -> Result<Reply, Error> {
        let files = match <[OwnedFd; 2]>::try_from(files) {
            Ok([state, memory]) if self.paused => {
                SnapshotFiles { state: File::from(state), memory: File::from(memory) }
            }
            _ => {
                return Ok(Reply::Failed {
                    message: "a snapshot needs a paused machine and two files".into(),
                    no_space: false,
                });
            }
        };
        let _devices = self.workers.iter().map(|worker| worker.hold()).collect::<Result<Vec<_>, _>>()?;
        Ok(self.save(&files).map_or_else(|error| Reply::failed(&error), |()| Reply::Done))
    }

    fn save(&self, files: &SnapshotFiles) -> Result<(), Error> {
        let state = State {
            cpu_words: self.cpu_words.clone(),
            model: Some(self.model.clone()),
            memory_bytes: self.ram.bytes,
            platform: platform::save(&self.vm)?,
            cpus: self.vcpus.save()?,
            bus: self.bus.save(),
            vsock: self.vsock.save(),
            extents: self.ram.save(&files.memory).map_err(SnapshotError::Io)?,
        };
        state.write(&files.state)?;
        info!("saved the machine");
        Ok(())
    }
}
