//! Processes that live apart from their clients: the tasks that move their bytes in and out of the table.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use berth_protocol::{
    Attached, Code, ExitStatus, KEPT_PER_STREAM, Key, NextInput, Notice, Offsets, PerStream, Process, ProcessId,
    ProcessReport, ReaderId, Refusal, Stream, Table, View, WindowSize, budget_for,
};
use berth_runtime::bulk::Bulk;
use berth_runtime::fd::Fd;
use berth_runtime::relay::Chunks;
use parking_lot::{Mutex, MutexGuard};
use tokio::io::AsyncWriteExt;
use tokio::sync::{Notify, oneshot};
use tracing::warn;

use crate::cgroup::Cgroup;
use crate::children::{self, Child, Children, Command};
use crate::outbox::Outbox;
use crate::screen::Screen;
use crate::trees::Trees;

/// The pipes of bulk streams. What waits in one is charged to its writer, which for input is the agent.
const OUTPUT_PIPE: i32 = 1 << 20;
const INPUT_PIPE: i32 = 256 << 10;
/// How much of its output a terminal's screen is worked out from, if it has not been followed from the start.
const SCREEN_HISTORY: u64 = 1 << 20;
/// A stream mostly ends because its process is exiting. If the exit follows within this, it alone tells the clients.
const EXIT_FOLLOWS: Duration = Duration::from_millis(20);

/// What the table, which has no I/O, cannot hold of a process.
struct Live {
    key: Key,
    /// Told whenever the process's entry in the table changes.
    changed: Notify,
    kill: Notify,
    outputs: Mutex<PerStream<Option<Fd>>>,
    terminal: bool,
    /// A container's main process decides about its own children.
    is_signalled_alone: bool,
    /// From the first SSH client that joins a terminal on.
    screen: Mutex<Option<Screen>>,
    seat: Mutex<Seat>,
}

/// What passes from one SSH client of a process to the next.
#[derive(Debug, Default)]
pub struct Seat {
    pub holder: Option<ReaderId>,
    /// How far output has been sent.
    pub sent: Offsets,
    pub status_sent: bool,
}

struct State {
    table: Table,
    live: BTreeMap<Key, Arc<Live>>,
    starting: HashSet<ProcessId>,
}

pub struct Processes {
    state: Mutex<State>,
    started: Notify,
    pub trees: Arc<Trees>,
    children: Arc<Children>,
    outbox: Arc<Outbox>,
}

/// One process. It stays safe to use after the table has forgotten that.
#[derive(Clone)]
pub struct Handle {
    processes: Arc<Processes>,
    live: Arc<Live>,
}

/// A process to start, unless its id names one already.
pub struct Start {
    pub command: Result<Command, Refusal>,
    pub timeout: Option<Duration>,
    /// A helper of the agent's is not reported to the keeper.
    pub helper: bool,
}

impl Processes {
    pub fn new(memory_bytes: u64, children: Arc<Children>, outbox: Arc<Outbox>) -> Self {
        let table = Table::new(KEPT_PER_STREAM, budget_for(memory_bytes));
        Self {
            state: Mutex::new(State { table, live: BTreeMap::new(), starting: HashSet::new() }),
            started: Notify::new(),
            trees: Arc::new(Trees::new(children.clone(), outbox.clone())),
            children,
            outbox,
        }
    }

    pub fn reports(&self) -> Vec<ProcessReport> {
        self.state.lock().table.reports()
    }

    pub fn kept_bytes(&self) -> u64 {
        self.state.lock().table.kept()
    }

    pub fn forget(&self, id: &ProcessId) {
        let mut state = self.state.lock();
        if let Some(live) = state.table.forget(id).and_then(|key| state.live.remove(&key)) {
            live.changed.notify_waiters();
        }
    }

    /// The process `id`, once any start under that id has been decided.
    pub async fn find(self: &Arc<Self>, id: &ProcessId) -> Result<Handle, Refusal> {
        loop {
            let started = self.started.notified();
            {
                let state = self.state.lock();
                if !state.starting.contains(id) {
                    return match state.table.find(id).and_then(|key| state.live.get(&key)) {
                        Some(live) => Ok(Handle { processes: self.clone(), live: live.clone() }),
                        None => Err(Refusal::NoSuchProcess(id.clone())),
                    };
                }
            }
            started.await;
        }
    }

    /// Attaches to the process `id`, after starting it if need be. It must not be cancelled.
    pub async fn open(
        self: &Arc<Self>,
        id: ProcessId,
        start: Option<Start>,
        view: View,
    ) -> Result<(Handle, ReaderId, Attached), Refusal> {
        let handle = match (self.find(&id).await, start) {
            (Err(_), Some(start)) => self.begin(id, start).await?,
            (found, _) => found?,
        };
        // Nothing has been awaited since the start, so no output was read before this first client was there.
        let Some(attachment) = handle.update(|process| process.attach(view)) else {
            return Err(Refusal::new(Code::NoSuchProcess, "the process has been forgotten"));
        };
        let (reader, attached) = attachment?;
        Ok((handle, reader, attached))
    }

    async fn begin(self: &Arc<Self>, id: ProcessId, start: Start) -> Result<Handle, Refusal> {
        let command = start.command?;
        self.state.lock().starting.insert(id.clone());
        let child = self.children.start(command).await;
        let mut state = self.state.lock();
        state.starting.remove(&id);
        self.started.notify_waiters();
        let mut child = child?;
        let terminal = child.stderr.is_none();
        let key = state.table.insert(id.clone(), Process::new(child.pid as u32, terminal, child.stdin.is_some()));
        let outputs = Mutex::new(PerStream { stdout: Some(child.stdout.clone()), stderr: child.stderr.take() });
        let live = Arc::new(Live {
            key,
            changed: Notify::new(),
            kill: Notify::new(),
            outputs,
            terminal,
            is_signalled_alone: id.is_main() && self.children.defaults.lock().confinement.is_some(),
            screen: Mutex::default(),
            seat: Mutex::default(),
        });
        state.live.insert(key, live.clone());
        let handle = Handle { processes: self.clone(), live };
        if !start.helper {
            self.trees.add(id, child.cgroup.clone());
        }
        tokio::spawn(handle.clone().tend(child, start.timeout, start.helper));
        Ok(handle)
    }
}

impl Handle {
    /// Looks at the process, or changes it in a way that nobody waits for.
    pub fn with<T>(&self, look: impl FnOnce(&mut Process) -> T) -> Option<T> {
        self.processes.state.lock().table.get(self.live.key).map(look)
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Process) -> T) -> Option<T> {
        let result = self.with(change);
        self.live.changed.notify_waiters();
        result
    }

    /// Waits until `ready` gives something. `None` if the process has been forgotten.
    pub async fn until<T>(&self, mut ready: impl FnMut(&mut Process) -> Option<T>) -> Option<T> {
        loop {
            let changed = self.live.changed.notified();
            if let Some(result) = self.with(&mut ready)? {
                return Some(result);
            }
            changed.await;
        }
    }

    /// Tells whether the process was still running.
    pub fn signal(&self, signal: i32) -> bool {
        let running = self.with(|process| process.exit().is_none().then_some(process.pid));
        let Some(Some(pid)) = running else { return false };
        if self.live.is_signalled_alone {
            children::signal_process(pid as i32, signal);
        } else {
            children::signal_group(pid as i32, signal);
        }
        true
    }

    /// Kills the process and all that it started, unless it has exited.
    pub fn kill(&self) {
        self.live.kill.notify_one();
    }

    fn terminal(&self) -> Option<Fd> {
        self.live.outputs.lock().stdout.clone().filter(|_| self.live.terminal)
    }

    pub fn resize(&self, size: WindowSize) {
        if let Some(terminal) = self.terminal() {
            children::resize(&terminal, size);
        }
        if let Some(screen) = &mut *self.live.screen.lock() {
            screen.resize(size);
        }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.live.key == other.live.key
    }

    pub fn has_terminal(&self) -> bool {
        self.live.terminal
    }

    pub fn seat(&self) -> MutexGuard<'_, Seat> {
        self.live.seat.lock()
    }

    /// What draws the terminal as it is now. From the first call on, all of its output is followed for that.
    pub fn drawing(&self, size: WindowSize) -> Vec<u8> {
        let catch_up = || {
            let mut screen = Screen::new(size);
            screen.write(&self.with(|process| process.tail(Stream::Stdout, SCREEN_HISTORY)).unwrap_or_default());
            screen
        };
        self.live.screen.lock().get_or_insert_with(catch_up).drawing()
    }

    /// Asks the program in the foreground of a terminal to draw its screen again.
    pub fn redraw(&self) {
        if let Some(terminal) = self.terminal()
            && let Ok(group) = nix::unistd::tcgetpgrp(terminal)
            && group.as_raw() > 1
        {
            children::signal_group(group.as_raw(), libc::SIGWINCH);
        }
    }

    /// Closes the agent's end of a stream, so that the process's next write fails. A terminal is hung up.
    pub fn close_output(&self, stream: Stream) {
        self.live.outputs.lock()[stream] = None;
        self.update(|process| {
            process.end_output(stream);
            if self.live.terminal && stream == Stream::Stdout {
                process.input_refused();
            }
        });
    }

    fn append(&self, stream: Stream, data: Vec<u8>) {
        if let Some(screen) = &mut *self.live.screen.lock() {
            screen.write(&data);
        }
        self.processes.state.lock().table.append(self.live.key, stream, data);
        self.live.changed.notify_waiters();
    }

    async fn tend(self, child: Child, timeout: Option<Duration>, helper: bool) {
        let Child { stdin, cgroup, exit, stdout, .. } = child;
        drop(stdout);
        let end = async {
            let Some(status) = self.await_exit(exit, &cgroup, timeout).await else { return };
            self.processes.trees.report_kills(&cgroup);
            self.record_exit(status, helper);
            // The clients hear first.
            tokio::task::yield_now().await;
            self.processes.trees.exited(&cgroup);
            self.processes.children.release(cgroup);
        };
        tokio::join!(end, self.read(Stream::Stdout), self.read(Stream::Stderr), self.write(stdin));
    }

    /// Kills the process if that is asked for, or its time is up. `None` if the reaper has died.
    async fn await_exit(
        &self,
        mut exit: oneshot::Receiver<ExitStatus>,
        cgroup: &Cgroup,
        timeout: Option<Duration>,
    ) -> Option<ExitStatus> {
        let deadline = async {
            match timeout {
                Some(timeout) => tokio::time::sleep(timeout).await,
                None => std::future::pending().await,
            }
        };
        let timed_out = tokio::select! {
            biased;
            status = &mut exit => return status.ok(),
            () = self.live.kill.notified() => false,
            () = deadline => true,
        };
        cgroup.kill();
        Some(ExitStatus { timed_out, ..exit.await.ok()? })
    }

    /// All that the process wrote comes before its status.
    fn record_exit(&self, status: ExitStatus, helper: bool) {
        for stream in Stream::BOTH {
            let source = self.live.outputs.lock()[stream].clone();
            if let Some(source) = source {
                self.append(stream, children::drain(&source));
            }
        }
        self.update(|process| process.exited(status));
        let report = self.processes.state.lock().table.report(self.live.key);
        if !helper && let Some(report) = report {
            self.processes.outbox.notify(Notice::Process(report));
        }
    }

    /// Goes on after the exit, for what a background child still writes.
    async fn read(&self, stream: Stream) {
        let (mut chunks, bulk) = (Chunks::default(), Bulk::default());
        loop {
            let changed = self.live.changed.notified();
            let Some(source) = self.live.outputs.lock()[stream].clone() else { break };
            if self.with(|process| process.wants_output(stream)) == Some(false) {
                changed.await;
                continue;
            }
            tokio::select! {
                biased;
                chunk = chunks.read(&source) => match chunk {
                    Ok(chunk) if !chunk.is_empty() => {
                        bulk.grow_pipe(chunk.len(), &source, OUTPUT_PIPE);
                        self.append(stream, chunk);
                    }
                    // That is how a terminal ends.
                    Err(error) if error.raw_os_error() != Some(libc::EIO) => break warn!(%error, "cannot read a process's output"),
                    _ => break,
                },
                () = changed => {}
            }
        }
        // A terminal stays open until the exit: closing it would hang up a process that merely closed its streams.
        if self.live.terminal && stream == Stream::Stdout {
            let hung_up = || self.live.outputs.lock().stdout.is_none();
            self.until(|process| (process.exit().is_some() || hung_up()).then_some(())).await;
        } else {
            self.live.outputs.lock()[stream] = None;
            let _ = tokio::time::timeout(EXIT_FOLLOWS, self.until(|process| process.exit())).await;
        }
        self.close_output(stream);
    }

    async fn write(&self, stdin: Option<Fd>) {
        let Some(mut stdin) = stdin else { return };
        let bulk = Bulk::default();
        while let Some(NextInput::Write(data)) = self.until(Process::next_input).await {
            bulk.grow_pipe(data.len(), &stdin, INPUT_PIPE);
            let written = tokio::select! {
                biased;
                written = stdin.write_all(&data) => written.is_ok(),
                _ = self.until(|process| process.exit()) => false,
            };
            self.update(|process| if written { process.input_written(data.len()) } else { process.input_refused() });
        }
    }
}
