//! containerd's task service.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use berth_client::{Client, State, WindowSize};
use containerd_shim::protos::api::{
    CloseIORequest, ConnectRequest, ConnectResponse, CreateTaskRequest, CreateTaskResponse, DeleteRequest,
    DeleteResponse, Empty, ExecProcessRequest, KillRequest, PauseRequest, PidsRequest, PidsResponse, ProcessInfo,
    ResizePtyRequest, ResumeRequest, ShutdownRequest, StartRequest, StartResponse, StateRequest, StateResponse,
    StatsRequest, StatsResponse, Status, UpdateTaskRequest, WaitRequest, WaitResponse,
};
use containerd_shim::protos::cgroups::metrics::Metrics;
use containerd_shim::protos::events::task::{TaskCreate, TaskDelete, TaskExecAdded, TaskPaused, TaskResumed};
use containerd_shim::util::convert_to_any;
use containerd_shim::{ExitSignal, Task, TtrpcContext, TtrpcResult};
use parking_lot::Mutex;

use crate::bundle::Bundle;
use crate::container::{Container, pid};
use crate::events::Events;
use crate::failure::{Failure, to_status};
use crate::process::{Exit, Phase, Process};
use crate::streams::Paths;
use crate::{cgroups, translate};

/// containerd asks a node's containers one after another, so a guest that hangs would hold up the figures of all.
const STATS_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Service {
    client: Client,
    namespace: String,
    events: Arc<Events>,
    exit: Arc<ExitSignal>,
    containers: Mutex<HashMap<String, Arc<Container>>>,
}

async fn answer<T>(work: impl Future<Output = Result<T>>) -> TtrpcResult<T> {
    work.await.map_err(to_status)
}

async fn done(work: impl Future<Output = Result<()>>) -> TtrpcResult<Empty> {
    answer(work).await.map(|()| Empty::new())
}

impl Service {
    pub fn new(client: Client, namespace: String, events: Events, exit: Arc<ExitSignal>) -> Self {
        Self { client, namespace, events: Arc::new(events), exit, containers: Mutex::default() }
    }

    fn container(&self, id: &str) -> Result<Arc<Container>, Failure> {
        self.containers.lock().get(id).cloned().ok_or_else(|| Failure::NotFound(format!("container {id}")))
    }

    fn process(&self, id: &str, exec_id: &str) -> Result<Arc<Process>, Failure> {
        self.container(id)?.process(exec_id)
    }

    async fn add(&self, request: CreateTaskRequest) -> Result<()> {
        let CreateTaskRequest { id, bundle: folder, rootfs, stdin, stdout, stderr, terminal, checkpoint, .. } = request;
        anyhow::ensure!(checkpoint.is_empty(), "berth does not honour checkpoints; start the container afresh");
        if self.container(&id).is_ok() {
            return Err(Failure::Exists(format!("container {id}")).into());
        }
        let bundle = Bundle::read(&self.namespace, &id, folder.clone().into())?;
        let pause = bundle.pod().filter(|_| !bundle.is_pause()).map(|pod| self.container(pod)).transpose()?;
        let pause = pause.as_ref().map(|pause| &*pause.bundle);
        let paths = Paths { stdin, stdout, stderr, terminal };
        let (client, events) = (self.client.clone(), self.events.clone());
        let container = Container::create(client, events, bundle, pause, rootfs, paths).await?;
        self.containers.lock().insert(id.clone(), Arc::new(container));
        self.events.publish(TaskCreate { container_id: id, bundle: folder, pid: pid(), ..Default::default() }).await;
        Ok(())
    }

    async fn describe(&self, StateRequest { id, exec_id, .. }: StateRequest) -> Result<StateResponse> {
        let container = self.container(&id)?;
        let process = container.process(&exec_id)?;
        let (status, exit) = match process.phase() {
            Phase::Created => (Status::CREATED, None),
            Phase::Running(_) if is_paused(&container).await => (Status::PAUSED, None),
            Phase::Running(_) => (Status::RUNNING, None),
            Phase::Exited(exit) => (Status::STOPPED, Some(exit)),
        };
        let Paths { stdin, stdout, stderr, terminal } = process.paths.clone();
        Ok(StateResponse {
            id: if exec_id.is_empty() { id } else { exec_id.clone() },
            exec_id,
            bundle: container.bundle.folder.display().to_string(),
            pid: pid(),
            status: status.into(),
            exit_status: exit.as_ref().map_or(0, |exit| exit.status),
            exited_at: exit.map(|exit| exit.at).into(),
            stdin,
            stdout,
            stderr,
            terminal,
            ..Default::default()
        })
    }

    async fn remove(&self, DeleteRequest { id, exec_id, .. }: DeleteRequest) -> Result<DeleteResponse> {
        let Exit { status, at } = self.container(&id)?.delete(&exec_id).await?;
        if exec_id.is_empty() {
            self.containers.lock().remove(&id);
            let exited_at = Some(at.clone()).into();
            let event =
                TaskDelete { container_id: id, pid: pid(), exit_status: status, exited_at, ..Default::default() };
            self.events.publish(event).await;
        }
        Ok(DeleteResponse { pid: pid(), exit_status: status, exited_at: Some(at).into(), ..Default::default() })
    }
}

/// A sandbox that cannot tell is ending, and its exit is on its way.
async fn is_paused(container: &Container) -> bool {
    let Ok(sandbox) = container.sandbox() else { return false };
    sandbox.info().await.is_ok_and(|info| info.state == State::Paused)
}

/// In the form of version 1 of cgroups, which containerd takes on any host.
async fn metrics(container: &Container) -> Result<Metrics> {
    let mut metrics = Metrics::new();
    if container.bundle.is_pause() {
        return Ok(metrics);
    }
    if !matches!(container.main.phase(), Phase::Running(_)) {
        return Err(Failure::NotFound("process that still runs".into()).into());
    }
    let stats = tokio::time::timeout(STATS_TIMEOUT, container.sandbox()?.stats()).await.ok().transpose()?;
    let usage = stats.and_then(|stats| stats.guest).context("the guest does not answer")?;
    let used = usage.memory_total_bytes.saturating_sub(usage.memory_available_bytes);
    metrics.mut_cpu().mut_usage().total = usage.cpu_micros.saturating_mul(1000);
    metrics.mut_pids().current = usage.tasks;
    let memory = metrics.mut_memory();
    memory.total_rss = used;
    memory.mut_usage().usage = used;
    memory.mut_usage().limit = usage.memory_total_bytes;
    Ok(metrics)
}

#[async_trait]
impl Task for Service {
    async fn create(&self, _: &TtrpcContext, request: CreateTaskRequest) -> TtrpcResult<CreateTaskResponse> {
        answer(self.add(request)).await?;
        Ok(CreateTaskResponse { pid: pid(), ..Default::default() })
    }

    async fn start(&self, _: &TtrpcContext, request: StartRequest) -> TtrpcResult<StartResponse> {
        answer(async { self.container(&request.id)?.start(&request.exec_id).await }).await?;
        Ok(StartResponse { pid: pid(), ..Default::default() })
    }

    async fn state(&self, _: &TtrpcContext, request: StateRequest) -> TtrpcResult<StateResponse> {
        answer(self.describe(request)).await
    }

    async fn wait(&self, _: &TtrpcContext, request: WaitRequest) -> TtrpcResult<WaitResponse> {
        let Exit { status, at } =
            answer(async { Ok(self.process(&request.id, &request.exec_id)?.exit().await) }).await?;
        Ok(WaitResponse { exit_status: status, exited_at: Some(at).into(), ..Default::default() })
    }

    async fn delete(&self, _: &TtrpcContext, request: DeleteRequest) -> TtrpcResult<DeleteResponse> {
        answer(self.remove(request)).await
    }

    async fn kill(&self, _: &TtrpcContext, request: KillRequest) -> TtrpcResult<Empty> {
        done(async {
            let signal = request.signal.try_into().map_err(|_| anyhow!("{} is no signal", request.signal))?;
            self.container(&request.id)?.kill(&request.exec_id, signal, request.all).await
        })
        .await
    }

    async fn exec(&self, _: &TtrpcContext, request: ExecProcessRequest) -> TtrpcResult<Empty> {
        let ExecProcessRequest { id, exec_id, spec, stdin, stdout, stderr, terminal, .. } = request;
        done(async {
            let spec = serde_json::from_slice(&spec.value).context("reading the exec's spec")?;
            self.container(&id)?.add_exec(exec_id.clone(), &spec, Paths { stdin, stdout, stderr, terminal }).await?;
            self.events.publish(TaskExecAdded { container_id: id, exec_id, ..Default::default() }).await;
            Ok(())
        })
        .await
    }

    async fn resize_pty(&self, _: &TtrpcContext, request: ResizePtyRequest) -> TtrpcResult<Empty> {
        done(async {
            let size = WindowSize { rows: request.height.try_into()?, columns: request.width.try_into()? };
            self.process(&request.id, &request.exec_id)?.resize(size);
            Ok(())
        })
        .await
    }

    async fn close_io(&self, _: &TtrpcContext, request: CloseIORequest) -> TtrpcResult<Empty> {
        done(async {
            let process = self.process(&request.id, &request.exec_id)?;
            if request.stdin {
                process.close_input();
            }
            Ok(())
        })
        .await
    }

    async fn pause(&self, _: &TtrpcContext, request: PauseRequest) -> TtrpcResult<Empty> {
        done(async {
            self.container(&request.id)?.sandbox()?.pause().await?;
            self.events.publish(TaskPaused { container_id: request.id, ..Default::default() }).await;
            Ok(())
        })
        .await
    }

    async fn resume(&self, _: &TtrpcContext, request: ResumeRequest) -> TtrpcResult<Empty> {
        done(async {
            self.container(&request.id)?.sandbox()?.resume().await?;
            self.events.publish(TaskResumed { container_id: request.id, ..Default::default() }).await;
            Ok(())
        })
        .await
    }

    async fn update(&self, _: &TtrpcContext, request: UpdateTaskRequest) -> TtrpcResult<Empty> {
        done(async {
            let bundle = &self.container(&request.id)?.bundle;
            let wanted = serde_json::from_slice(&request.resources.value).context("reading the new resources")?;
            translate::check_update(bundle, &wanted)?;
            wanted.cpu().iter().try_for_each(|cpu| cgroups::pin(&cgroups::folders(bundle)?, cpu))
        })
        .await
    }

    async fn stats(&self, _: &TtrpcContext, request: StatsRequest) -> TtrpcResult<StatsResponse> {
        answer(async {
            let metrics = metrics(&*self.container(&request.id)?).await?;
            Ok(StatsResponse { stats: Some(convert_to_any(Box::new(metrics))?).into(), ..Default::default() })
        })
        .await
    }

    async fn pids(&self, _: &TtrpcContext, request: PidsRequest) -> TtrpcResult<PidsResponse> {
        answer(async { Ok(self.container(&request.id)?) }).await?;
        // A caller would look a guest's numbers up on the host.
        Ok(PidsResponse { processes: vec![ProcessInfo { pid: pid(), ..Default::default() }], ..Default::default() })
    }

    async fn connect(&self, _: &TtrpcContext, _: ConnectRequest) -> TtrpcResult<ConnectResponse> {
        let version = env!("CARGO_PKG_VERSION").into();
        Ok(ConnectResponse { shim_pid: pid(), task_pid: pid(), version, ..Default::default() })
    }

    async fn shutdown(&self, _: &TtrpcContext, _: ShutdownRequest) -> TtrpcResult<Empty> {
        if self.containers.lock().is_empty() {
            self.exit.signal();
        }
        Ok(Empty::new())
    }
}
