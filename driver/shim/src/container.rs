//! One of containerd's tasks: a sandbox with its processes, or a pod's pause container, which is only an entry here.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use berth_client::image::Image;
use berth_client::{Client, Code, Error, Exec, OnDisconnect, Options, ProcessId, Sandbox};
use containerd_shim::protos::api::Mount;
use containerd_shim::protos::events::task::{TaskExecStarted, TaskExit, TaskOOM, TaskStart};
use parking_lot::Mutex;
use tracing::warn;

use crate::bundle::Bundle;
use crate::events::Events;
use crate::failure::Failure;
use crate::process::{Exit, KILLED, NOT_STARTED, Phase, Process};
use crate::streams::{Paths, Streams};
use crate::translate::{self, Shared};
use crate::{cgroups, root, traces};

const SIGKILL: u8 = libc::SIGKILL as u8;
/// What a guest gets to report the end of a main process that has been killed.
const KILL_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Container {
    pub bundle: Arc<Bundle>,
    pub main: Arc<Process>,
    client: Client,
    events: Arc<Events>,
    /// A pause container has none.
    plan: Option<(Image, Options)>,
    sandbox: OnceLock<Sandbox>,
    execs: Mutex<HashMap<String, Arc<Process>>>,
}

/// containerd wants a process on the host for each, and the guest's are not there.
pub fn pid() -> u32 {
    std::process::id()
}

impl Container {
    /// `pause` is that of its pod. Nothing boots yet.
    pub async fn create(
        client: Client,
        events: Arc<Events>,
        bundle: Bundle,
        pause: Option<&Bundle>,
        mounts: Vec<Mount>,
        paths: Paths,
    ) -> Result<Self> {
        let bundle = Arc::new(bundle);
        let shared = Shared::of(pause.unwrap_or(&bundle))?;
        let spec = bundle.spec.process().as_ref().context("the container has no process")?;
        let mut plan = None;
        if !bundle.is_pause() {
            let options = translate::options(client.options(), &bundle, shared, cgroups::folders(&bundle)?)?;
            let (client, bundle) = (client.clone(), bundle.clone());
            let image = tokio::task::spawn_blocking(move || root::image(&client, &bundle, &mounts)).await??;
            plan = Some((image, options));
        }
        let main = Arc::new(Process::new(String::new(), translate::process(spec)?, paths).await?);
        Ok(Self { bundle, main, client, events, plan, sandbox: OnceLock::new(), execs: Mutex::default() })
    }

    pub fn sandbox(&self) -> Result<&Sandbox, Failure> {
        self.sandbox.get().ok_or(Failure::WrongState("the container runs no VM"))
    }

    pub fn process(&self, exec_id: &str) -> Result<Arc<Process>, Failure> {
        if exec_id.is_empty() {
            return Ok(self.main.clone());
        }
        self.execs.lock().get(exec_id).cloned().ok_or_else(|| Failure::NotFound(format!("exec {exec_id}")))
    }

    pub async fn add_exec(&self, exec_id: String, spec: &oci_spec::runtime::Process, paths: Paths) -> Result<()> {
        self.sandbox()?;
        if self.process(&exec_id).is_ok() {
            return Err(Failure::Exists(format!("exec {exec_id}")).into());
        }
        let process = Process::new(exec_id.clone(), translate::exec(spec, &self.bundle)?, paths).await?;
        self.execs.lock().insert(exec_id, Arc::new(process));
        Ok(())
    }

    pub async fn start(self: &Arc<Self>, exec_id: &str) -> Result<()> {
        let process = self.process(exec_id)?;
        let _turn = process.turn.lock().await;
        let streams = process.take_streams()?;
        let started = if exec_id.is_empty() { self.boot().await } else { self.spawn(&process).await.map(Some) };
        let channel = started.inspect_err(|_| drop(process.set_exited(NOT_STARTED)))?;
        process.set_running(channel.as_ref().map(|channel| channel.id().clone()));
        let (container_id, pid) = (self.bundle.id.clone(), pid());
        if exec_id.is_empty() {
            self.events.publish(TaskStart { container_id, pid, ..Default::default() }).await;
        } else {
            let exec_id = exec_id.into();
            self.events.publish(TaskExecStarted { container_id, exec_id, pid, ..Default::default() }).await;
        }
        if let Some(channel) = channel {
            tokio::spawn(self.clone().follow(process.clone(), self.sandbox()?.clone(), channel, streams));
        }
        Ok(())
    }

    async fn boot(&self) -> Result<Option<berth_client::Process>> {
        let Some((image, options)) = &self.plan else { return Ok(None) };
        let folders = cgroups::folders(&self.bundle)?;
        cgroups::create(&folders)?;
        if let Some(cpu) = translate::resources(&self.bundle).and_then(|all| all.cpu().as_ref()) {
            cgroups::pin(&folders, cpu)?;
        }
        let options = Options { main: Some(self.main.spec()), ..options.clone() };
        let (sandbox, channel) = self.client.run(image, options, OnDisconnect::Keep).await?;
        self.sandbox.get_or_init(|| sandbox);
        Ok(Some(channel))
    }

    async fn spawn(&self, process: &Process) -> Result<berth_client::Process> {
        let exec = Exec { id: None, spec: process.spec(), on_disconnect: OnDisconnect::Kill };
        match self.sandbox()?.spawn(exec).await {
            Err(error) if has_ended(&error) => Err(Failure::WrongState("the container has ended").into()),
            spawned => Ok(spawned?),
        }
    }

    async fn follow(
        self: Arc<Self>,
        process: Arc<Process>,
        sandbox: Sandbox,
        channel: berth_client::Process,
        mut streams: Streams,
    ) {
        let ended = process.carry(&sandbox, channel, &mut streams).await;
        let status = ended.inspect_err(|error| warn!(%error, id = self.bundle.id, "a process is lost")).ok();
        if process.exec_id.is_empty() {
            self.execs.lock().values().for_each(|exec| exec.note_kill());
            if self.bundle.pod().is_some() {
                process.drain(&streams.outputs).await;
            }
            if status.is_some_and(|status| status.oom_killed) {
                self.events.publish(TaskOOM { container_id: self.bundle.id.clone(), ..Default::default() }).await;
            }
            // Only then is its termination message on the host, and are its ports free for the next.
            if let Err(error) = end(&sandbox, status.is_none()).await {
                warn!(%error, id = self.bundle.id, "the sandbox did not end in good order");
            }
        }
        drop(streams);
        self.exited(&process, status.map_or(KILLED, |status| status.code().into())).await;
    }

    async fn exited(&self, process: &Process, status: u32) {
        let Exit { status, at } = process.set_exited(status);
        let container_id = self.bundle.id.clone();
        let id = if process.exec_id.is_empty() { container_id.clone() } else { process.exec_id.clone() };
        let exited_at = Some(at).into();
        let exit = TaskExit { container_id, id, pid: pid(), exit_status: status, exited_at, ..Default::default() };
        self.events.publish(exit).await;
    }

    /// With `all`, what the process has started gets the signal too.
    pub async fn kill(self: &Arc<Self>, exec_id: &str, signal: u8, all: bool) -> Result<()> {
        let process = self.process(exec_id)?;
        let turn = process.turn.lock().await;
        let id = match process.phase() {
            Phase::Exited(_) => return Err(Failure::NotFound("process that still runs".into()).into()),
            Phase::Running(Some(id)) => id,
            Phase::Created | Phase::Running(None) => {
                if [libc::SIGKILL, libc::SIGTERM, libc::SIGINT].contains(&signal.into()) {
                    self.exited(&process, 128 + u32::from(signal)).await;
                }
                return Ok(());
            }
        };
        drop(turn);
        if signal == SIGKILL {
            process.note_kill();
        }
        tokio::select! {
            sent = self.signal(&id, signal, all) => sent,
            _ = process.exit() => Ok(()),
        }
    }

    /// A guest that hangs or lies must not keep its pod from going.
    async fn end_machine_unless_exited(self: Arc<Self>, sandbox: Sandbox) {
        if tokio::time::timeout(KILL_TIMEOUT, self.main.exit()).await.is_ok() {
            return;
        }
        warn!(id = self.bundle.id, "a container has outlived SIGKILL, so its machine is ended");
        if let Err(error) = self.client.remove(sandbox.name(), true).await {
            warn!(%error, id = self.bundle.id, "cannot end a machine");
        }
    }

    async fn signal(self: &Arc<Self>, id: &ProcessId, signal: u8, all: bool) -> Result<()> {
        let sandbox = self.sandbox()?;
        let is_final = signal == SIGKILL && id.is_main();
        if is_final {
            tokio::spawn(self.clone().end_machine_unless_exited(sandbox.clone()));
        }
        let sent = if all { sandbox.signal_tree(id, signal).await } else { sandbox.signal(id, signal).await };
        match sent {
            Ok(()) => Ok(()),
            // Its exit is on its way.
            Err(error) if has_ended(&error) => Ok(()),
            Err(error) if is_final => {
                warn!(%error, id = self.bundle.id, "the guest takes no signal");
                Ok(())
            }
            Err(error) => Err(error.into()),
        }
    }

    pub async fn delete(&self, exec_id: &str) -> Result<Exit> {
        let process = self.process(exec_id)?;
        let _turn = process.turn.lock().await;
        let exit = match process.phase() {
            Phase::Running(_) => return Err(Failure::WrongState("the process still runs; kill it first").into()),
            Phase::Created => process.set_exited(KILLED),
            Phase::Exited(exit) => exit,
        };
        if exec_id.is_empty() {
            traces::remove(&self.client, &self.bundle).await?;
        } else {
            self.execs.lock().remove(exec_id);
        }
        Ok(exit)
    }
}

fn has_ended(error: &Error) -> bool {
    matches!(error, Error::NotRunning { .. } | Error::Disconnected { .. })
        || matches!(error.code(), Code::ProcessEnded | Code::Stopping | Code::NoSuchSandbox)
}

/// A sandbox stops by itself with its main process. One whose process was lost may not have.
async fn end(sandbox: &Sandbox, is_lost: bool) -> Result<(), Error> {
    if is_lost { sandbox.stop(Duration::ZERO).await } else { sandbox.ended().await }
}
