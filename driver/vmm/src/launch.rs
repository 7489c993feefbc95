//! Starts the processes of one machine, each with only the descriptors that it needs.

use std::convert::Infallible;
use std::ffi::CStr;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use nix::unistd::{ForkResult, Pid, dup2_stderr, fork, getpid, getppid, pipe2};
use serde::{Deserialize, Serialize};

use crate::control::{self, Reply};
use crate::kvm::snapshot::Snapshot;
use crate::{During, Error, emulated, file_server, kvm};

/// Options for both engines. The guest ends its machine with a triple fault, on a panic too.
const KERNEL_OPTIONS: &str = "console=ttyS0 quiet reboot=t panic=-1 no_timer_check tsc=reliable dummy.numdummies=0 \
    rcupdate.rcu_cpu_stall_suppress=1 page_reporting.page_reporting_order=9";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Engine {
    Kvm,
    Emulated,
}

impl Engine {
    /// Each shared folder takes one of the machine's few interrupt lines.
    pub fn max_shares(self) -> usize {
        if self == Self::Kvm { 8 } else { 5 }
    }
}

impl std::fmt::Display for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if *self == Self::Kvm { "kvm" } else { "emulated" })
    }
}

#[derive(Debug, Clone)]
pub struct Share {
    pub folder: PathBuf,
    pub read_only: bool,
    /// The guest's user and group that appear to own the invoking user's files.
    pub guest_owner: (u32, u32),
}

impl Share {
    /// The name under which the guest mounts the share at this position.
    pub fn tag(index: usize) -> String {
        format!("share{index}")
    }
}

#[derive(Debug)]
pub struct Launch {
    pub engine: Engine,
    pub vcpus: u8,
    pub memory_bytes: u64,
    pub kernel: File,
    pub initramfs: &'static [u8],
    /// The guest's `/dev/vda`, read-only.
    pub image: File,
    /// The guest's `/dev/vdb`.
    pub disk: File,
    pub shares: Vec<Share>,
    /// Resumes this instead of booting.
    pub snapshot: Option<Snapshot>,
    /// The host port on which the guest may open one connection.
    pub agent_port: u32,
}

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
    /// Takes [`control::Command`]s.
    pub control: OwnedFd,
    /// The connection that the guest opens to `agent_port`.
    pub agent: OwnedFd,
    /// The serial console, mixed with whatever the parts print.
    pub console: OwnedFd,
}

/// The vmm's ends of what is in [`Machine`].
pub(crate) struct Wires {
    pub control: OwnedFd,
    pub agent: UnixStream,
    pub console: File,
}

/// Starts a machine. `scratch` is a private folder in which a socket lives for a moment.
///
/// # Safety
///
/// It forks, so the calling process must have one thread.
pub unsafe fn launch(launch: Launch, scratch: &Path) -> Result<Machine, Error> {
    // The file server's crate leaves it to its confinement to stop a hostile guest's `../` in a rename or an unlink.
    if launch.shares.iter().any(|share| !share.read_only) && crate::confine::landlock_version().is_none() {
        return Err("this kernel has no Landlock; add it to the lsm= list, or share with :ro")
            .during("share a writable folder");
    }
    let (control, far_control) =
        socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC).during("make a socket")?;
    let (agent, far_agent) = UnixStream::pair().during("make a socket")?;
    let (console, far_console) = pipe2(OFlag::O_CLOEXEC).during("make a pipe")?;
    let wires = Wires { control: far_control, agent: far_agent, console: far_console.into() };
    let (mut parts, mut share_sockets) = (Vec::new(), Vec::new());
    let (log, report) =
        (wires.console.try_clone().during("copy a pipe")?, wires.control.try_clone().during("copy a socket")?);
    let start = |role, name, keep: &[RawFd], run: Box<dyn FnOnce() -> Result<Infallible, Error> + '_>| {
        let report = (role == Role::Vmm).then(|| report.as_fd());
        // SAFETY: our caller promises that there is one thread.
        unsafe { fork_part(name, keep, log.as_fd(), report, run) }.map(|pid| Part { role, pid })
    };
    for share in &launch.shares {
        let (listener, socket) = rendezvous(scratch)?;
        share_sockets.push(socket);
        let keep = [listener.as_raw_fd()];
        parts.push(start(Role::FileServer, c"berth-files", &keep, Box::new(|| file_server::run(share, listener)))?);
    }
    let mut keep = vec![wires.control.as_raw_fd(), wires.agent.as_raw_fd(), wires.console.as_raw_fd()];
    if launch.engine == Engine::Kvm {
        keep.extend([&launch.kernel, &launch.image, &launch.disk].map(AsRawFd::as_raw_fd));
        keep.extend(share_sockets.iter().map(AsRawFd::as_raw_fd));
        keep.extend(launch.snapshot.iter().map(|snapshot| snapshot.memory.as_raw_fd()));
        let run = || kvm::run(launch, KERNEL_OPTIONS, wires, share_sockets);
        parts.push(start(Role::Vmm, c"berth-vmm", &keep, Box::new(run))?);
    } else {
        let (listener, vsock) = rendezvous(scratch)?;
        let pid = emulated::spawn_qemu(&launch, KERNEL_OPTIONS, &wires.console, &vsock, &share_sockets)?;
        parts.push(Part { role: Role::Emulator, pid });
        keep.push(listener.as_raw_fd());
        let run = || emulated::serve_vsock(listener, wires, launch.agent_port);
        parts.push(start(Role::Vmm, c"berth-vmm", &keep, Box::new(run))?);
    }
    Ok(Machine { parts, control, agent: agent.into(), console })
}

/// A listener whose one connection is already waiting. vhost-user back ends take nothing else.
fn rendezvous(scratch: &Path) -> Result<(UnixListener, UnixStream), Error> {
    let path = scratch.join("vhost");
    let _ = std::fs::remove_file(&path);
    let listener = UnixListener::bind(&path).during("make a vhost-user socket")?;
    let socket = UnixStream::connect(&path).during("connect a vhost-user socket")?;
    std::fs::remove_file(&path).during("remove a vhost-user socket")?;
    Ok((listener, socket))
}

/// Makes the calling process die with `parent`, and undoes the parent's signal mask.
pub(crate) fn tie_to(parent: Pid) -> nix::Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    SigSet::empty().thread_set_mask()?;
    if getppid() == parent { Ok(()) } else { Err(nix::Error::ESRCH) }
}

/// # Safety
///
/// The calling process must have one thread.
unsafe fn fork_part(
    name: &CStr,
    keep: &[RawFd],
    log: BorrowedFd<'_>,
    report: Option<BorrowedFd<'_>>,
    run: impl FnOnce() -> Result<Infallible, Error>,
) -> Result<Pid, Error> {
    let parent = getpid();
    // SAFETY: with one thread, the child inherits no lock that is held.
    if let ForkResult::Parent { child } = unsafe { fork() }.during("start a process")? {
        return Ok(child);
    }
    // A panic on any thread ends the part, and never unwinds into the parent's code.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::abort()
    }));
    let Err(error) = (|| {
        tie_to(parent)
            .and_then(|()| prctl::set_name(name))
            .and_then(|()| dup2_stderr(log))
            .during("set up a process")?;
        let mut keep: Vec<_> = keep.iter().copied().chain(report.map(|fd| fd.as_raw_fd())).chain([2]).collect();
        keep.sort_unstable();
        let mut first = 2;
        for kept in keep.into_iter().map(|fd| fd as u32).chain([u32::MAX]) {
            // SAFETY: the owners of these descriptors are the parent's values, which the child never uses or drops.
            if first < kept && unsafe { libc::syscall(libc::SYS_close_range, first, kept - 1, 0) } != 0 {
                return Err(std::io::Error::last_os_error()).during("close descriptors (berth needs Linux 5.9)");
            }
            first = kept.saturating_add(1);
        }
        run()
    })();
    end(report, &error)
}

/// Ends this part, and tells the keeper why.
pub(crate) fn end(report: Option<BorrowedFd<'_>>, why: &dyn std::fmt::Display) -> ! {
    if report.is_none_or(|socket| control::send(socket, &Reply::Ended(why.to_string()), &[]).is_err()) {
        eprintln!("{why}");
    }
    // SAFETY: ending the process at once is always sound; the parent's exit handlers must not run here.
    unsafe { libc::_exit(1) }
}
