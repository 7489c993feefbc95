//! How a process becomes a keeper: it leaves behind all that its launcher gave it, but for two descriptors.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{ForkResult, dup2_stdin, dup2_stdout, fork, setsid};

use crate::run::keep;
use crate::signals;

/// What standard input and output were before [`detach`].
pub struct Inherited {
    pub input: OwnedFd,
    pub output: OwnedFd,
}

/// Runs a keeper. Standard input is the lock on the sandbox's folder, and standard output the launcher's connection.
///
/// # Safety
///
/// It forks, so the process must have one thread and must own no descriptor above 2.
pub unsafe fn main(boot: &str) -> ExitCode {
    // A keeper starts its helper by the same way in, which every program that can be a keeper has.
    if boot == berth_secrets::ARGUMENT {
        return berth_secrets::main();
    }
    // SAFETY: the caller promises both.
    match unsafe { detach() } {
        // SAFETY: there is still one thread.
        Ok(Inherited { input, output }) => unsafe { keep(boot, input.into(), output) },
        // There is no log yet. The launcher sees its connection end.
        Err(_) => ExitCode::FAILURE,
    }
}

/// Leaves behind the launcher's session, descriptors, signal settings, limits and umask. The process that called it
/// exits, so that the keeper is no child of its launcher.
///
/// # Safety
///
/// As for [`main`].
pub unsafe fn detach() -> io::Result<Inherited> {
    // SAFETY: with one thread, the child inherits no lock that is held.
    if let ForkResult::Parent { .. } = unsafe { fork() }? {
        // SAFETY: ending the process at once is always sound.
        unsafe { libc::_exit(0) };
    }
    // SAFETY: nothing owns the descriptors that are closed.
    Errno::result(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) })?;
    // An ignored signal would never be read, and an ignored SIGCHLD would lose the machine's statuses.
    for inherited in signals::handled().iter().chain([Signal::SIGCHLD]) {
        // SAFETY: no handler is installed.
        unsafe { signal(inherited, SigHandler::SigDfl) }?;
    }
    setsid()?;
    signals::handled().thread_set_mask()?;
    umask(Mode::from_bits_truncate(0o077));
    std::env::set_current_dir("/")?;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    nix::sys::prctl::set_name(c"berth-keeper")?;
    let input = io::stdin().as_fd().try_clone_to_owned()?;
    let output = io::stdout().as_fd().try_clone_to_owned()?;
    let null = File::open("/dev/null")?;
    dup2_stdin(&null)?;
    dup2_stdout(&null)?;
    Ok(Inherited { input, output })
}
