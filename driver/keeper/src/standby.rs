//! A keeper that is forked ahead of need, which spares a sandbox's start a second load of the program.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use berth_model::call::KEEPER_COMMAND;
use berth_vmm::control;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::{ForkResult, Pid, dup2_stderr, dup2_stdin, dup2_stdout, fork};

use crate::daemon::detach;
use crate::run::keep;

// Fields of /proc/self/stat, as proc(5) counts them.
const FIRST_FIELD_AFTER_NAME: usize = 3;
const ARG_START: usize = 48;
const ENV_END: usize = 51;

/// If it is never woken, it ends with the process that forked it.
#[derive(Debug)]
pub struct Standby {
    socket: UnixStream,
    /// The keeper's parent, which exits at once.
    child: Pid,
}

impl Standby {
    /// `None` if this process is no fit parent for a keeper, which is then to be started from the program.
    ///
    /// # Safety
    ///
    /// The process must have one thread and must own no descriptor above 2.
    pub unsafe fn fork() -> io::Result<Option<Self>> {
        // A preloaded library would be inherited by the vmm, whose system calls are limited.
        if std::env::var_os("LD_PRELOAD").is_some() {
            return Ok(None);
        }
        let (socket, far) = UnixStream::pair()?;
        // SAFETY: with one thread, the child inherits no lock that is held.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            return Ok(Some(Self { socket, child }));
        }
        drop(socket);
        // SAFETY: our caller's promises hold in the child, where `far` is the only other descriptor.
        let stood_by = unsafe { stand_by(far) };
        // The usual failure is that the launcher has ended without starting a sandbox.
        std::process::exit(stood_by.is_err().into())
    }

    /// Makes it the keeper that `boot` describes, with the folder's lock and its first client's connection.
    pub fn wake(mut self, boot: &str, lock: &File, launcher: &UnixStream) -> io::Result<()> {
        match nix::sys::wait::waitpid(self.child, None) {
            // Where SIGCHLD is ignored, the kernel has reaped it.
            Ok(_) | Err(Errno::ECHILD) => {}
            Err(error) => return Err(error.into()),
        }
        control::send(&self.socket, &(boot.len() as u64), &[lock.as_fd(), launcher.as_fd()])?;
        self.socket.write_all(boot.as_bytes())
    }
}

/// Receives what [`Standby::wake`] sends, and is then the keeper.
///
/// # Safety
///
/// As for [`Standby::fork`], but for `socket`.
unsafe fn stand_by(socket: UnixStream) -> io::Result<()> {
    dup2_stdin(&socket)?;
    dup2_stdout(&socket)?;
    dup2_stderr(File::open("/dev/null")?)?;
    drop(socket);
    // SAFETY: there is one thread, and nothing owns a descriptor any more.
    let socket = File::from(unsafe { detach() }?.input);
    poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)?;
    let (len, files): (u64, _) = control::receive(&socket)?;
    let [lock, launcher] = <[OwnedFd; 2]>::try_from(files).map_err(|_| io::Error::other("a descriptor is missing"))?;
    let boot = io::read_to_string(socket.take(len))?;
    // SAFETY: there is still one thread.
    unsafe {
        forget_launcher(&format!("berth {KEEPER_COMMAND} {boot}"))?;
        keep(&boot, lock.into(), launcher);
    }
    Ok(())
}

/// Where the kernel has put this process's arguments, and after them its environment.
fn argument_area() -> io::Result<Range<usize>> {
    let stat = fs::read_to_string("/proc/self/stat")?;
    let (_, fields) = stat.rsplit_once(") ").ok_or(io::ErrorKind::InvalidData)?;
    let field = |number: usize| fields.split(' ').nth(number - FIRST_FIELD_AFTER_NAME)?.parse::<usize>().ok();
    match (field(ARG_START), field(ENV_END)) {
        (Some(start), Some(end)) if start < end => Ok(start..end),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

/// Overwrites the launcher's arguments and environment with `title`, and keeps only `PATH`. Otherwise the vmm would
/// inherit the user's secrets, and `pkill -f 'berth run'` would end sandboxes.
///
/// # Safety
///
/// The process must have one thread.
unsafe fn forget_launcher(title: &str) -> io::Result<()> {
    let area = argument_area()?;
    let path = std::env::var_os("PATH");
    // SAFETY: no other thread reads the environment.
    unsafe { libc::clearenv() };
    // SAFETY: the area is part of the stack. No other thread reads it, no Rust value refers to it, and the C library's
    // pointers into it still lead to terminated strings afterwards.
    let strings = unsafe { std::slice::from_raw_parts_mut(area.start as *mut u8, area.len()) };
    let len = title.len().min(strings.len() - 1);
    strings.fill(0);
    strings[..len].copy_from_slice(&title.as_bytes()[..len]);
    if let Some(path) = path {
        // SAFETY: no other thread reads the environment.
        unsafe { std::env::set_var("PATH", path) };
    }
    Ok(())
}
