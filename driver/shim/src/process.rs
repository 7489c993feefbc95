//! A container's main process or an exec, as containerd sees it: created, then running, and then exited.

use std::fs::File;
use std::io;
use std::time::Duration;

use anyhow::Result;
use berth_client::{
    Error, ExitStatus, PerStream, ProcessEvent, ProcessId, ProcessSpec, Sandbox, Stream, View, WindowSize,
};
use containerd_shim::protos::protobuf::well_known_types::timestamp::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::warn;

use crate::failure::Failure;
use crate::streams::{self, Output, Paths, Streams};

/// The status of a process that was killed, or has gone with its machine.
pub const KILLED: u32 = 137;
/// What the CRI reports of a process that could not start.
pub const NOT_STARTED: u32 = 128;
/// How long the output of a killed process waits for a reader.
const LAST_READ_TIMEOUT: Duration = Duration::from_secs(5);
const USUAL_SIZE: WindowSize = WindowSize { rows: 24, columns: 80 };

#[derive(Debug, Clone)]
pub enum Phase {
    Created,
    /// A pause container is no process in any guest.
    Running(Option<ProcessId>),
    Exited(Exit),
}

#[derive(Debug, Clone)]
pub struct Exit {
    pub status: u32,
    pub at: Timestamp,
}

#[derive(Debug)]
pub struct Process {
    /// Empty for the main process.
    pub exec_id: String,
    pub paths: Paths,
    /// Held through a start, so that a signal comes before or after that.
    pub turn: tokio::sync::Mutex<()>,
    spec: ProcessSpec,
    streams: Mutex<Option<Streams>>,
    input_writer: Mutex<Option<File>>,
    phase: watch::Sender<Phase>,
    size: watch::Sender<WindowSize>,
    killed: watch::Sender<bool>,
}

impl Process {
    pub async fn new(exec_id: String, spec: ProcessSpec, paths: Paths) -> Result<Self> {
        let (streams, input_writer) = paths.open().await?;
        Ok(Self {
            exec_id,
            paths,
            turn: Default::default(),
            spec,
            streams: Mutex::new(Some(streams)),
            input_writer: Mutex::new(input_writer),
            phase: watch::Sender::new(Phase::Created),
            size: watch::Sender::new(USUAL_SIZE),
            killed: watch::Sender::new(false),
        })
    }

    pub fn spec(&self) -> ProcessSpec {
        let terminal = self.paths.terminal.then(|| *self.size.borrow());
        ProcessSpec { terminal, stdin: !self.paths.stdin.is_empty(), ..self.spec.clone() }
    }

    pub fn phase(&self) -> Phase {
        self.phase.borrow().clone()
    }

    /// Only the one start of a process gets them.
    pub fn take_streams(&self) -> Result<Streams, Failure> {
        self.streams.lock().take().ok_or(Failure::WrongState("the process has been started already"))
    }

    pub fn set_running(&self, id: Option<ProcessId>) {
        self.phase.send_replace(Phase::Running(id));
    }

    pub fn set_exited(&self, status: u32) -> Exit {
        let exit = Exit { status, at: Timestamp::now() };
        self.streams.lock().take();
        self.phase.send_replace(Phase::Exited(exit.clone()));
        exit
    }

    pub async fn exit(&self) -> Exit {
        let mut phases = self.phase.subscribe();
        loop {
            if let Phase::Exited(exit) = &*phases.borrow_and_update() {
                return exit.clone();
            }
            phases.changed().await.expect("this has the sender");
        }
    }

    pub fn resize(&self, size: WindowSize) {
        self.size.send_replace(size);
    }

    pub fn close_input(&self) {
        self.input_writer.lock().take();
    }

    /// From now on, output that nobody reads does not hold up the exit.
    pub fn note_kill(&self) {
        self.killed.send_replace(true);
    }

    /// Carries the streams until the process has exited. It fails if that went with its machine.
    pub async fn carry(
        &self,
        sandbox: &Sandbox,
        mut channel: berth_client::Process,
        streams: &mut Streams,
    ) -> Result<ExitStatus, Error> {
        let mut helpers = JoinSet::new();
        if let Some(input) = streams.input.take() {
            helpers.spawn(streams::feed(input, channel.input(), self.paths.terminal));
        }
        if self.paths.terminal {
            let (mut sizes, remote) = (self.size.subscribe(), channel.remote());
            sizes.mark_changed();
            helpers.spawn(async move {
                while sizes.changed().await.is_ok() {
                    remote.resize(*sizes.borrow_and_update());
                }
            });
        }
        let mut resumed_at = None;
        loop {
            match channel.next().await {
                Ok(ProcessEvent::Output(stream, data)) => self.write(&mut streams.outputs[stream], &data).await,
                Ok(ProcessEvent::Exited(status)) => return Ok(status),
                Ok(ProcessEvent::OutputEnd(_) | ProcessEvent::CaughtUp) => {}
                // A sandbox does not wait long for a slow reader, but has kept the rest.
                Err(Error::ChannelLost { id, offsets, .. }) if resumed_at != Some(offsets) => {
                    resumed_at = Some(offsets);
                    channel = sandbox.attach(&id, View::Follow { from: offsets.into(), input: false }).await?;
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn write(&self, output: &mut Option<Output>, data: &[u8]) {
        let Some(open) = output else { return };
        if let Err(error) = self.unless_abandoned(open.write(data)).await {
            warn!(%error, "the rest of a process's output is dropped");
            *output = None;
        }
    }

    /// A containerd that restarts reads no more of a process that it finds exited.
    pub async fn drain(&self, outputs: &PerStream<Option<Output>>) {
        for output in Stream::BOTH.into_iter().filter_map(|stream| outputs[stream].as_ref()) {
            if let Err(error) = self.unless_abandoned(output.drained()).await {
                warn!(%error, "the end of a process's output may not have been read");
            }
        }
    }

    async fn unless_abandoned(&self, work: impl Future<Output = io::Result<()>>) -> io::Result<()> {
        let abandoned = async {
            self.killed.subscribe().wait_for(|killed| *killed).await.map(drop).expect("this has the sender");
            tokio::time::sleep(LAST_READ_TIMEOUT).await;
        };
        tokio::select! {
            biased;
            done = work => done,
            () = abandoned => Err(io::Error::other("it has been killed, and nobody reads")),
        }
    }
}
