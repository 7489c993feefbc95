//! Starts the processes of one machine, each with only the descriptors that it needs.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use berth_files::wire::MAX_MESSAGE;
use nix::fcntl::OFlag;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, setsockopt, socketpair, sockopt};
use nix::unistd::{Pid, pipe2};

use crate::config::{Config, Engine};
use crate::confine::{self, Profile};
use crate::control::Wires;
use crate::emulated::qemu::Sockets;
use crate::error::{During, Error};
use crate::process::Child;
use crate::{emulated, file_server, kvm};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Vmm,
    /// QEMU, on the emulated engine.
    Emulator,
    FileServer,
}

#[derive(Debug, Clone, Copy)]
pub struct Part {
    pub role: Role,
    pub pid: Pid,
}

/// A running machine. Its parts are children of the calling thread, and die with it.
#[derive(Debug)]
pub struct Machine {
    pub parts: Vec<Part>,
    /// Takes [`Command`](crate::control::Command)s.
    pub control: OwnedFd,
    /// The connection that the guest opens to `agent_port`.
    pub agent: OwnedFd,
    /// The serial console, mixed with whatever the parts print.
    pub console: OwnedFd,
}

/// Starts a machine. `socket_path` is a private place at which a socket lives for a moment.
///
/// # Safety
///
/// It forks, so the calling process must have one thread.
pub unsafe fn launch(config: Config, socket_path: &Path) -> Result<Machine, Error> {
    confine::check(Profile::FileServer(&config.shares))?;
    let (control, far_control) =
        socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC).during("make a socket")?;
    let (agent, far_agent) = UnixStream::pair().during("make a socket")?;
    let (console, far_console) = pipe2(OFlag::O_CLOEXEC).during("make a pipe")?;
    let wires = Wires { control: far_control, agent: far_agent, console: File::from(far_console) };

    let mut parts = Vec::new();
    let mut file_server = None;
    if !config.shares.is_empty() {
        let (near, far) = UnixStream::pair().during("make a socket")?;
        // The host's limit may make it less. Each time that it is full, a large read waits for the device.
        setsockopt(&far, sockopt::SndBuf, &MAX_MESSAGE).during("make a socket")?;
        file_server = Some(near);
        let keep = vec![far.as_raw_fd(), config.log.as_raw_fd()];
        let child = Child { name: c"berth-files", keep, stderr: wires.console.as_fd(), report: None };
        // SAFETY: our caller promises that there is one thread.
        let pid = unsafe { child.fork(|| file_server::run(&config.shares, config.memory_bytes, far)) }?;
        parts.push(Part { role: Role::FileServer, pid });
    }
    // SAFETY: as above.
    parts.extend(unsafe { start_engine(config, wires, file_server, socket_path) }?);
    Ok(Machine { parts, control, agent: agent.into(), console })
}

/// # Safety
///
/// As for [`launch`].
unsafe fn start_engine(
    config: Config,
    wires: Wires,
    file_server: Option<UnixStream>,
    socket_path: &Path,
) -> Result<Vec<Part>, Error> {
    let stderr = wires.console.try_clone().during("copy a pipe")?;
    let report = wires.control.try_clone().during("copy a socket")?;
    let keep =
        vec![wires.control.as_raw_fd(), wires.agent.as_raw_fd(), wires.console.as_raw_fd(), config.log.as_raw_fd()];
    let mut vmm = Child { name: c"berth-vmm", keep, stderr: stderr.as_fd(), report: Some(report.as_fd()) };
    vmm.keep.extend(file_server.iter().map(AsRawFd::as_raw_fd));
    match config.engine {
        Engine::Kvm => {
            vmm.keep.extend([&config.kernel, &config.disk].map(AsRawFd::as_raw_fd));
            vmm.keep.extend(config.image.iter().map(|extent| extent.file.as_raw_fd()));
            vmm.keep.extend(config.volumes.iter().map(|volume| volume.file.as_raw_fd()));
            vmm.keep.extend(config.snapshot.iter().map(|snapshot| snapshot.memory.as_raw_fd()));
            // SAFETY: our caller promises that there is one thread.
            let pid = unsafe { vmm.fork(|| kvm::machine::run(config, wires, file_server)) }?;
            Ok(vec![Part { role: Role::Vmm, pid }])
        }
        Engine::Emulated => {
            let (listener, vsock) = rendezvous(socket_path).during("make a vhost-user socket")?;
            let (near_monitor, monitor) = UnixStream::pair().during("make a socket")?;
            let (mut shares, mut device_sockets) = (None, None);
            if let Some(server) = file_server {
                let (listener, socket) = rendezvous(socket_path).during("make a vhost-user socket")?;
                vmm.keep.push(listener.as_raw_fd());
                (shares, device_sockets) = (Some(socket), Some(emulated::fs::Sockets { qemu: listener, server }));
            }
            let qemu = emulated::qemu::spawn(&config, &wires.console, Sockets { monitor, vsock, shares })?;
            vmm.keep.extend([listener.as_raw_fd(), near_monitor.as_raw_fd()]);
            // SAFETY: as above.
            let pid = unsafe {
                vmm.fork(|| emulated::vsock::serve(listener, near_monitor, device_sockets, wires, config.agent_port))
            }?;
            Ok(vec![Part { role: Role::Emulator, pid: qemu }, Part { role: Role::Vmm, pid }])
        }
    }
}

/// A listener whose one connection is already waiting. vhost-user back ends take nothing else.
fn rendezvous(path: &Path) -> io::Result<(UnixListener, UnixStream)> {
    // A killed keeper may have left one.
    if path.try_exists()? {
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    let socket = UnixStream::connect(path)?;
    fs::remove_file(path)?;
    Ok((listener, socket))
}
