//! Joins this program's streams to a process.
//!
//! Output is written on the main thread, which may block. So input has a thread of its own.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use berth_client::{
    Client, HEADER_LEN, Input, MAX_DATA, Position, Process, ProcessEvent, ProcessState, Sandbox, Stream, View, text,
};
use berth_runtime::bulk::Bulk;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::io::AsyncWriteExt;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use crate::output::{TIMED_OUT, notice};
use crate::signals::Signals;
use crate::target::Target;
use crate::terminal::{self, DetachKeys, Raw};

/// A pipe that carries a bulk stream to or from this program is grown to hold one frame.
const BULK_PIPE: i32 = MAX_DATA as i32;
const CTRL_D: &[u8] = b"\x04";

#[derive(Clone, Copy)]
pub enum Role<'a> {
    /// Signals and a closed output are passed on, and with `input` standard input too.
    Controls {
        signals: &'a Signals,
        input: bool,
    },
    Watches,
}

/// Returns the process's status, or 0 if it runs on.
pub async fn control(client: &Client, target: &Target, view: View, input: bool) -> Result<u8> {
    let (sandbox, process) = client.awake(&target.sandbox, async |sandbox| open(sandbox, target, view).await).await?;
    if process.has_terminal() && !input {
        notice(format_args!(
            "this only shows the terminal; to type, run `berth attach -i {}/{}`",
            target.sandbox, target.id
        ));
    }
    let signals = Signals::catch(sandbox.name())?;
    Ok(follow(&sandbox, process, Role::Controls { signals: &signals, input }).await?.unwrap_or(0))
}

/// Returns the process's status. Nothing that happens to this program reaches the process.
pub async fn wait(client: &Client, target: &Target, timeout: Option<Duration>) -> Result<u8> {
    let exit = async {
        let (_, process) =
            client.awake(&target.sandbox, async |sandbox| sandbox.attach(&target.id, View::Exit).await).await?;
        Ok(process.wait().await?.code())
    };
    let Some(timeout) = timeout else { return exit.await };
    tokio::time::timeout(timeout, exit).await.unwrap_or_else(|_| {
        notice(format_args!("process {} has not ended after {}, and runs on", target.id, text::duration(timeout)));
        Ok(TIMED_OUT)
    })
}

/// Prints the output. Nothing that happens to this program reaches the process.
pub async fn watch(sandbox: &Sandbox, target: &Target, view: View) -> Result<()> {
    if follow(sandbox, open(sandbox, target, view).await?, Role::Watches).await?.is_none() {
        tell_if_lost(sandbox, target).await?;
    }
    Ok(())
}

/// Attaches, and says which bytes it is too late for.
pub async fn open(sandbox: &Sandbox, target: &Target, view: View) -> berth_client::Result<Process> {
    let process = sandbox.attach(&target.id, view).await?;
    let from_oldest: &[Stream] = match view {
        View::Follow { from: Position::Natural, .. } if process.has_terminal() => &[],
        View::Follow { from: Position::At { stderr: None, .. }, .. } => &[Stream::Stderr],
        View::Follow { from: Position::At { .. }, .. } | View::Exit | View::Nothing | View::Input => &[],
        View::Follow { .. } | View::Kept => &Stream::BOTH,
    };
    for &stream in from_oldest {
        if let oldest @ 1.. = process.offsets()[stream] {
            notice(format_args!("bytes 0 to {oldest} of {stream} are no longer kept; see --keep-output to keep more"));
        }
    }
    Ok(process)
}

/// Nobody knows how much a process wrote whose VM ended first.
pub async fn tell_if_lost(sandbox: &Sandbox, target: &Target) -> Result<()> {
    let processes = sandbox.processes().await?;
    if processes.iter().any(|process| process.id == target.id && process.state == ProcessState::Lost) {
        notice(format_args!("process {} was lost with its VM, so any output after this is missing", target.id));
    }
    Ok(())
}

/// The process's status, or `None` if it runs on.
pub async fn follow(sandbox: &Sandbox, mut process: Process, role: Role<'_>) -> Result<Option<u8>> {
    let controls = matches!(role, Role::Controls { .. });
    let (input_failed, mut input_ended) = oneshot::channel();
    let mut raw = None;
    if let Role::Controls { signals, input } = role {
        signals.direct_to(sandbox, &process);
        if input {
            raw = start_feeding(&process, input_failed);
        }
    }
    let mut outputs = Outputs::default();
    loop {
        let event = tokio::select! {
            biased;
            Ok(interruption) = &mut input_ended, if !input_ended.is_terminated() => {
                drop(raw);
                return interrupted(&process, interruption).map(|()| None);
            }
            event = process.next() => event?,
        };
        match event {
            ProcessEvent::Output(stream, data) => match outputs.write(stream, &data) {
                Err(Errno::EPIPE) if controls => process.remote().close_output(stream),
                written => written.map_err(io::Error::from).with_context(|| format!("cannot write {stream}"))?,
            },
            ProcessEvent::OutputEnd(_) => {}
            ProcessEvent::CaughtUp => return Ok(None),
            ProcessEvent::Exited(status) => {
                drop(raw);
                if status.oom_killed && controls {
                    notice("the process ran out of memory and was killed; give the sandbox more with --memory");
                }
                return Ok(Some(status.code()));
            }
        }
    }
}

/// Why this program leaves while the process runs.
enum Interruption {
    Detach,
    /// Its standard input cannot be read, which must not pass for its end.
    Unreadable(Errno),
}

fn interrupted(process: &Process, interruption: Interruption) -> Result<()> {
    match interruption {
        Interruption::Detach => {
            process.remote().detach();
            notice(format_args!("detached; process {} runs on", process.id()));
            Ok(())
        }
        Interruption::Unreadable(errno) => Err(io::Error::from(errno)).context("cannot read standard input"),
    }
}

#[derive(Default)]
pub struct Outputs {
    /// Those whose reader has gone.
    closed: Vec<Stream>,
    bulk: Bulk,
}

impl Outputs {
    /// A stream fails with `EPIPE` once. After that, what is written to it is dropped.
    pub fn write(&mut self, stream: Stream, data: &[u8]) -> nix::Result<()> {
        let written = match stream {
            _ if self.closed.contains(&stream) => Ok(()),
            Stream::Stdout => {
                self.bulk.grow_pipe(data.len(), io::stdout(), BULK_PIPE);
                write_all(io::stdout().as_fd(), data)
            }
            Stream::Stderr => write_all(io::stderr().as_fd(), data),
        };
        if written == Err(Errno::EPIPE) {
            self.closed.push(stream);
        }
        written
    }
}

/// Another program may have made a stream that it shares with us non-blocking.
fn when_ready(
    fd: BorrowedFd<'_>,
    ready: PollFlags,
    mut operation: impl FnMut() -> nix::Result<usize>,
) -> nix::Result<usize> {
    loop {
        match operation() {
            Err(Errno::EAGAIN | Errno::EINTR) => {}
            result => return result,
        }
        match poll(&mut [PollFd::new(fd, ready)], PollTimeout::NONE) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno),
        }
    }
}

fn write_all(fd: BorrowedFd<'_>, mut data: &[u8]) -> nix::Result<()> {
    while !data.is_empty() {
        let count = when_ready(fd, PollFlags::POLLOUT, || nix::unistd::write(fd, data))?;
        data = &data[count..];
    }
    Ok(())
}

/// Returns the user's terminal, if that has been made raw for the process's.
fn start_feeding(process: &Process, interrupt: oneshot::Sender<Interruption>) -> Option<Raw> {
    let has_terminal = process.has_terminal();
    let raw = if has_terminal { Raw::enter() } else { None };
    let mut keys = None;
    if raw.is_some() {
        process.remote().resize(terminal::size());
        keys = Some(DetachKeys::default());
    }
    let input = process.input();
    let runtime = Handle::current();
    std::thread::spawn(move || {
        // A write fails only if the process takes no more or the channel has ended, and the main thread sees both.
        if let Ok(Some(interruption)) = runtime.block_on(feed(input, has_terminal, keys)) {
            drop(interrupt.send(interruption));
        }
    });
    raw
}

async fn feed(mut input: Input, has_terminal: bool, mut keys: Option<DetachKeys>) -> io::Result<Option<Interruption>> {
    let stdin = io::stdin();
    let mut buffer = vec![0; MAX_DATA - HEADER_LEN];
    let bulk = Bulk::default();
    loop {
        let count = match when_ready(stdin.as_fd(), PollFlags::POLLIN, || nix::unistd::read(&stdin, &mut buffer)) {
            Ok(0) => break,
            Ok(count) => count,
            // The user's terminal has been hung up.
            Err(Errno::EIO) if keys.is_some() => break,
            Err(errno) => return Ok(Some(Interruption::Unreadable(errno))),
        };
        bulk.grow_pipe(count, &stdin, BULK_PIPE);
        let typed = keys.as_mut().map(|keys| keys.filter(&buffer[..count]));
        input.write_all(typed.as_ref().map_or(&buffer[..count], |typed| &typed.passed)).await?;
        input.flush().await?;
        if typed.is_some_and(|typed| typed.detach) {
            return Ok(Some(Interruption::Detach));
        }
    }
    // A terminal's input has no end but Ctrl-D, which is right for piped input and wrong for a lost terminal.
    if has_terminal && keys.is_none() {
        input.write_all(CTRL_D).await?;
    }
    input.shutdown().await?;
    Ok(None)
}
