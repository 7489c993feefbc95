//! A keeper that is forked ahead of need, which spares a sandbox's start a second load of the program.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use berth_vmm::control;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::{ForkResult, dup2_stderr, dup2_stdin, dup2_stdout, fork};

use super::{KEEPER_COMMAND, detach, keep};
use crate::Result;
use crate::sandbox::launch::{STANDBY, Standby};

/// Forks the keeper of the next sandbox that this process starts. If it starts none, that keeper ends with it.
///
/// # Safety
///
/// The process must have one thread and must own no descriptor above 2.
pub unsafe fn stand_by() {
    // A preloaded library would be inherited by the vmm, whose system calls are limited.
    if std::env::var_os("LD_PRELOAD").is_some() {
        return;
    }
    let Ok((socket, far)) = UnixStream::pair() else { return };
    // SAFETY: with one thread, the child inherits no lock that is held.
    match unsafe { fork() } {
        Ok(ForkResult::Parent { child }) => *STANDBY.lock() = Some(Standby { socket, child }),
        Ok(ForkResult::Child) => {
            drop(socket);
            // SAFETY: our caller's promises hold in the child, where `far` is the only other descriptor.
            if let Ok((boot, lock, launcher)) = unsafe { await_orders(far) } {
                keep(&boot, lock, launcher);
            }
            std::process::exit(0)
        }
        Err(_) => {}
    }
}

/// Receives what [`Standby::wake`] sends.
///
/// # Safety
///
/// As for [`stand_by`], but for `socket`.
unsafe fn await_orders(socket: UnixStream) -> Result<(String, File, OwnedFd)> {
    dup2_stdin(&socket).and_then(|()| dup2_stdout(&socket))?;
    dup2_stderr(File::open("/dev/null")?)?;
    drop(socket);
    // SAFETY: there is one thread, and nothing owns a descriptor any more.
    let (mut socket, _) = unsafe { detach() }?;
    poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)?;
    let (len, files): (u64, _) = control::receive(&socket)?;
    let [lock, launcher] = <[OwnedFd; 2]>::try_from(files).map_err(|_| io::Error::other("a descriptor is missing"))?;
    let boot = io::read_to_string(socket.by_ref().take(len))?;
    // SAFETY: there is still one thread.
    unsafe { forget_launcher(&format!("berth {KEEPER_COMMAND} {boot}")) }?;
    Ok((boot, lock.into(), launcher))
}

/// Overwrites the launcher's arguments and environment with `title`, and keeps only `PATH`. Otherwise the vmm would
/// inherit the user's secrets, and `pkill -f 'berth run'` would end sandboxes.
///
/// # Safety
///
/// The process must have one thread.
unsafe fn forget_launcher(title: &str) -> io::Result<()> {
    let (stat, path) = (fs::read_to_string("/proc/self/stat")?, std::env::var_os("PATH"));
    // proc(5) counts fields from 1, and the second is the name.
    let field = |number: usize| stat.rsplit_once(") ")?.1.split(' ').nth(number - 3)?.parse::<usize>().ok();
    let (start, end) = field(48).zip(field(51)).filter(|(start, end)| start < end).ok_or(io::ErrorKind::InvalidData)?;
    // SAFETY: the kernel put the arguments, then the environment, in that part of the stack. No other thread reads
    // them, no Rust value refers to them, and the C library's pointers into them still lead to terminated strings.
    unsafe {
        libc::clearenv();
        let strings = std::slice::from_raw_parts_mut(start as *mut u8, end - start);
        let len = title.len().min(strings.len() - 1);
        strings.fill(0);
        strings[..len].copy_from_slice(&title.as_bytes()[..len]);
        path.into_iter().for_each(|path| std::env::set_var("PATH", path));
    }
    Ok(())
}
