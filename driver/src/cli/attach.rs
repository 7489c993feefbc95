//! Joins this program's streams and signals to a process.
//!
//! Output is written on the main thread, which may block. So input and signals each have a thread of their own.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use berth::{Berth, Input, Process, ProcessEvent, ProcessId, Remote, Sandbox, Stream, View};
use berth_protocol::frame::{HEADER_LEN, MAX_DATA};
use berth_runtime::bulk::Bulk;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::runtime::Handle;

use super::args::Target;
use super::terminal::{self, DetachKeys, Raw};
use super::{FAILED, notice};

/// How long an earlier signal may still take to be confirmed when another arrives.
const CONFIRMATION: Duration = Duration::from_secs(1);
/// A pipe that carries a bulk stream to or from this program is grown to hold one frame.
const BULK_PIPE: i32 = MAX_DATA as i32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Signals and a closed output are passed on.
    Controls {
        input: bool,
    },
    Watches,
}

pub async fn to(berth: &Berth, target: &Target, view: View, controls: bool) -> Result<u8> {
    let sandbox = berth.open(&target.sandbox)?;
    let process = sandbox.attach(&target.id, view).await?;
    let role = if controls {
        Role::Controls { input: matches!(view, View::Follow { input: true, .. }) }
    } else {
        Role::Watches
    };
    Ok(follow(&sandbox, process, role).await?.unwrap_or(0))
}

/// The process's status, or `None` if it runs on.
pub async fn follow(sandbox: &Sandbox, process: Process, role: Role) -> Result<Option<u8>> {
    let signals = if role == Role::Watches { Signals::default() } else { Signals::catch(sandbox)? };
    follow_with(signals, process, role).await
}

pub async fn follow_with(signals: Signals, mut process: Process, role: Role) -> Result<Option<u8>> {
    let (remote, has_terminal) = (process.remote(), process.has_terminal());
    let _ = signals.target.set((process.id().clone(), remote.clone()));
    let writes = role == Role::Controls { input: true };
    let raw = (writes && has_terminal).then(Raw::enter).flatten();
    if raw.is_some() {
        remote.resize(terminal::size());
    }
    let (detach, mut detached) = tokio::sync::oneshot::channel();
    if writes {
        let (input, runtime, keys) = (process.input(), Handle::current(), raw.is_some().then(DetachKeys::default));
        std::thread::spawn(move || runtime.block_on(feed(input, has_terminal, keys)).map(|()| detach.send(())));
    }
    let (mut closed, bulk) = (Vec::new(), Bulk::default());
    loop {
        let event = tokio::select! {
            biased;
            Ok(()) = &mut detached, if !detached.is_terminated() => {
                remote.detach();
                drop(raw);
                notice(format_args!("detached; process {} runs on", process.id()));
                return Ok(None);
            }
            event = process.next() => event?,
        };
        match event {
            ProcessEvent::Output(stream, data) if !closed.contains(&stream) => {
                match if stream == Stream::Stdout {
                    bulk.grow_pipe(data.len(), io::stdout(), BULK_PIPE);
                    write_all(io::stdout().as_fd(), &data)
                } else {
                    write_all(io::stderr().as_fd(), &data)
                } {
                    Err(Errno::EPIPE) if role != Role::Watches => {
                        closed.push(stream);
                        remote.close_output(stream);
                    }
                    written => written.map_err(io::Error::from).with_context(|| format!("cannot write {stream}"))?,
                }
            }
            ProcessEvent::Exited(status) => {
                drop(raw);
                if status.oom_killed && role != Role::Watches {
                    notice("the process ran out of memory and was killed; give the sandbox more with --memory");
                }
                return Ok(Some(status.code()));
            }
            ProcessEvent::CaughtUp => return Ok(None),
            _ => {}
        }
    }
}

/// Another program may have made a stream that it shares with us non-blocking.
fn patiently(
    fd: BorrowedFd<'_>,
    ready: PollFlags,
    mut operation: impl FnMut() -> nix::Result<usize>,
) -> nix::Result<usize> {
    loop {
        match operation() {
            Err(Errno::EAGAIN | Errno::EINTR) => _ = poll(&mut [PollFd::new(fd, ready)], PollTimeout::NONE),
            result => return result,
        }
    }
}

fn write_all(fd: BorrowedFd<'_>, mut data: &[u8]) -> nix::Result<()> {
    while !data.is_empty() {
        data = &data[patiently(fd, PollFlags::POLLOUT, || nix::unistd::write(fd, data))?..];
    }
    Ok(())
}

/// Returns `Some` if the user asked to detach.
async fn feed(mut input: Input, has_terminal: bool, mut keys: Option<DetachKeys>) -> Option<()> {
    let (stdin, mut buffer, bulk) = (io::stdin(), vec![0; MAX_DATA - HEADER_LEN], Bulk::default());
    while let Ok(count @ 1..) = patiently(stdin.as_fd(), PollFlags::POLLIN, || nix::unistd::read(&stdin, &mut buffer)) {
        bulk.grow_pipe(count, &stdin, BULK_PIPE);
        let (typed, detach) = keys.as_mut().map(|keys| keys.filter(&buffer[..count])).unzip();
        input.write_all(typed.as_deref().unwrap_or(&buffer[..count])).await.and(input.flush().await).ok()?;
        if detach == Some(true) {
            return Some(());
        }
    }
    // A terminal's input has no end but Ctrl-D, which is right for piped input and wrong for a lost terminal.
    if has_terminal && keys.is_none() {
        input.write_all(b"\x04").await.ok()?;
    }
    input.shutdown().await.ok().and(None)
}

#[derive(Default)]
pub struct Signals {
    target: Arc<OnceLock<(ProcessId, Remote)>>,
}

impl Signals {
    /// A signal that comes before the process is known waits for that.
    pub fn catch(sandbox: &Sandbox) -> Result<Self> {
        let caught: SigSet =
            [Signal::SIGINT, Signal::SIGTERM, Signal::SIGQUIT, Signal::SIGHUP, Signal::SIGWINCH].into_iter().collect();
        caught.thread_block()?;
        let (signals, sandbox) = (Self::default(), sandbox.clone());
        let (target, unconfirmed) = (signals.target.clone(), Arc::new(Mutex::new(())));
        std::thread::spawn(move || {
            while let Ok(signal) = caught.wait() {
                if signal == Signal::SIGWINCH {
                    target.get().inspect(|(_, remote)| remote.resize(terminal::size()));
                    continue;
                }
                let (sandbox, target, unconfirmed) = (sandbox.clone(), target.clone(), unconfirmed.clone());
                std::thread::spawn(move || pass_on(&sandbox, &target, signal, &unconfirmed));
            }
        });
        Ok(signals)
    }
}

fn pass_on(
    sandbox: &Sandbox,
    target: &OnceLock<(ProcessId, Remote)>,
    signal: Signal,
    unconfirmed: &Mutex<()>,
) -> Result<()> {
    let Some(_one_at_a_time) = unconfirmed.try_lock_for(CONFIRMATION) else {
        terminal::restore();
        let resume = target.get().map_or("`berth procs` shows whether it started".into(), |(id, _)| {
            format!("resume with `berth attach {}/{id}`", sandbox.name())
        });
        notice(format_args!("the guest does not answer, so the process was not signalled; {resume}"));
        std::process::exit(FAILED.into());
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    if runtime.block_on(sandbox.signal(&target.wait().0, signal as u8)).is_err() {
        // It stays unconfirmed, so the next signal ends this client.
        std::mem::forget(_one_at_a_time);
    }
    Ok(())
}
