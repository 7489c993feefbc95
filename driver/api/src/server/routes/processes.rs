//! Starts processes, and acts on them.

use std::collections::BTreeMap;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use axum::{Extension, Json};
use berth_client::{
    Code, Error, Exec, Position, ProcessId, ProcessInfo, ProcessSpec, Refusal, Result, Sandbox, View, WindowSize, text,
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::output::{self, FRAMES, Reader};
use crate::server::error::Answer;
use crate::server::extract::{Fields, Query, Segment, Target, parse};
use crate::server::idempotency::{self, Attempt};
use crate::server::streams::{self, JSON_LINES};
use crate::server::wire::events::OutputEvent;
use crate::server::wire::objects::{Process, all};
use crate::server::wire::options;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Terminal {
    #[schema(maximum = 65535)]
    rows: u16,
    #[schema(maximum = 65535)]
    columns: u16,
}

impl From<Terminal> for WindowSize {
    fn from(Terminal { rows, columns }: Terminal) -> Self {
        Self { rows, columns }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Command {
    /// A program and its arguments.
    #[schema(example = json!(["echo", "hello"]))]
    command: Vec<String>,
    /// One id starts one process, however often it is asked for.
    id: Option<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    workdir: Option<String>,
    user: Option<String>,
    /// Seconds, after which it is killed with all that it has started.
    timeout: Option<f64>,
    /// Without it, its standard input is empty.
    #[serde(default)]
    stdin: bool,
    terminal: Option<Terminal>,
}

impl Command {
    fn exec(self) -> Result<Exec> {
        options::check_text("a path or a user", self.workdir.iter().chain(&self.user))?;
        let spec = ProcessSpec {
            argv: options::command(self.command)?,
            env: options::variables(self.env)?,
            workdir: self.workdir,
            user: self.user,
            terminal: self.terminal.map(Into::into),
            stdin: self.stdin,
            timeout: self.timeout.map(|time| options::seconds("timeout", time)).transpose()?,
        };
        Ok(Exec { id: self.id.map(|id| parse("id", &id)).transpose()?, spec, ..Exec::default() })
    }
}

/// An idempotency key stands in for an id.
async fn start(
    target: &mut Target,
    mut command: Command,
    headers: &HeaderMap,
    view: View,
) -> Result<berth_client::Process> {
    command.id = command.id.or_else(|| idempotency::key_digest(headers).map(|digest| digest[..32].into()));
    let exec = &command.exec()?;
    target.awake(|sandbox| async move { sandbox.start(exec.clone(), view).await }).await
}

async fn find(sandbox: &Sandbox, id: &ProcessId) -> Result<ProcessInfo> {
    Ok(sandbox.process(id).await?.ok_or_else(|| Refusal::NoSuchProcess(id.clone()))?)
}

/// Starts a process, unless its id names one already. Its output is recorded
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/processes", request_body = Command, responses((status = 201, description = "The process", body = Process)))]
pub async fn start_process(
    mut target: Target,
    headers: HeaderMap,
    Fields(command): Fields<Command>,
) -> Answer<(StatusCode, Json<Process>)> {
    let id = start(&mut target, command, &headers, View::Nothing).await?.id().clone();
    Ok((StatusCode::CREATED, Json(find(&target.sandbox, &id).await?.into())))
}

/// Starts a process, unless its id names one already, and follows it from its first byte
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/run", request_body = Command, responses(
    (status = 200, description = "Its output", content((OutputEvent = JSON_LINES), (String = FRAMES))),
))]
pub async fn run_process(mut target: Target, headers: HeaderMap, Fields(command): Fields<Command>) -> Answer<Response> {
    let process = start(&mut target, command, &headers, View::Follow { from: Position::START, input: false }).await?;
    let unrecorded_in = target.caller.is_remote().then_some(target.sandbox);
    Ok(output::respond(Reader { process, unrecorded_in }, &headers))
}

/// Lists a sandbox's processes, also those that have ended
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/processes", responses((status = 200, description = "Oldest first", body = Vec<Process>)))]
pub async fn list_processes(target: Target) -> Answer<Json<Vec<Process>>> {
    Ok(all(target.sandbox.processes().await?))
}

/// With the guest's own counts of its bytes, which only a list asks for.
async fn describe(sandbox: &Sandbox, id: &ProcessId) -> Result<Process> {
    let found = sandbox.processes().await?.into_iter().find(|process| process.id == *id);
    Ok(found.ok_or_else(|| Refusal::NoSuchProcess(id.clone()))?.into())
}

/// Describes a process
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/processes/{process}", responses((status = 200, description = "The process", body = Process)))]
pub async fn get_process(target: Target, Segment(id): Segment<ProcessId>) -> Answer<Json<Process>> {
    Ok(Json(describe(&target.sandbox, &id).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Wait {
    /// Seconds, after which the process is described as it is.
    timeout: Option<f64>,
}

async fn ended(target: &mut Target, id: &ProcessId) -> Result {
    let exit = |sandbox: Sandbox| async move { sandbox.attach(id, View::Exit).await?.wait().await };
    let mut waited = target.awake(exit).await;
    // The sandbox has ended, and its records tell what became of the process.
    if waited.as_ref().is_err_and(|error| error.code() == Code::ChannelLost) {
        waited = target.awake(exit).await;
    }
    match waited {
        Err(error) if error.code() != Code::ProcessLost => Err(error),
        _ => Ok(()),
    }
}

/// Waits until a process has ended
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/processes/{process}/wait", params(Wait), responses((status = 200, description = "The process", body = Process)))]
pub async fn wait_for_process(
    mut target: Target,
    Segment(id): Segment<ProcessId>,
    Query(wait): Query<Wait>,
) -> Answer<Json<Process>> {
    let patience = wait.timeout.map(|time| options::patience("timeout", time)).transpose()?;
    let waited = match patience {
        Some(patience) => tokio::time::timeout(patience, ended(&mut target, &id)).await,
        None => Ok(ended(&mut target, &id).await),
    };
    Ok(Json(match waited {
        Ok(ended) => ended.and(find(&target.sandbox, &id).await)?.into(),
        Err(_) => describe(&target.sandbox, &id).await?,
    }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Input {
    /// How many bytes of input come before this body. Without it the body is appended.
    offset: Option<u64>,
    /// The input ends after this body.
    #[serde(default)]
    end: bool,
}

#[derive(Serialize, ToSchema)]
pub struct InputTaken {
    /// How many bytes the process has been given in all.
    offset: u64,
}

/// Writes to a process's standard input
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/processes/{process}/input", params(Input),
    request_body(content = Option<String>, content_type = "application/octet-stream"),
    responses((status = 200, description = "The guest has all", body = InputTaken)),
)]
pub async fn write_input(
    mut target: Target,
    Segment(id): Segment<ProcessId>,
    Query(input): Query<Input>,
    headers: HeaderMap,
    body: Body,
) -> Answer<Json<InputTaken>> {
    if input.offset.is_none() && idempotency::key_digest(&headers).is_some() {
        return Err(Error::invalid("a key does not make input safe to repeat; give its offset").into());
    }
    target.awake(|sandbox| async move { sandbox.ready().await }).await?;
    let offset = target.sandbox.write_input(&id, input.offset, streams::reader(body), input.end).await?;
    Ok(Json(InputTaken { offset }))
}

/// A name such as `TERM`, or a number.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "a signal is a number, or a name such as \"TERM\"")]
enum SignalName {
    Number(u8),
    Name(String),
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Signal {
    signal: SignalName,
    /// It reaches all that the process has started, and not only its group.
    #[serde(default)]
    tree: bool,
}

/// Signals a process
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/processes/{process}/signal", request_body = Signal, responses((status = 204, description = "The guest has sent it")))]
pub async fn signal_process(
    mut target: Target,
    Segment(id): Segment<ProcessId>,
    Fields(Signal { signal, tree }): Fields<Signal>,
) -> Answer<StatusCode> {
    let number = match signal {
        SignalName::Number(number) => text::signal(&number.to_string())?,
        SignalName::Name(name) => text::signal(&name)?,
    };
    let id = &id;
    let send = |sandbox: Sandbox| async move {
        if tree { sandbox.signal_tree(id, number).await } else { sandbox.signal(id, number).await }
    };
    target.awake(send).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Gives a process's terminal another size
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/processes/{process}/resize", request_body = Terminal, responses((status = 204, description = "It has that size")))]
pub async fn resize_terminal(
    mut target: Target,
    Segment(id): Segment<ProcessId>,
    Fields(size): Fields<Terminal>,
) -> Answer<StatusCode> {
    let (id, size) = (&id, size.into());
    target.awake(|sandbox| async move { sandbox.resize(id, size).await }).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Kills all of a process, and frees its id
#[utoipa::path(delete, path = "/v1/sandboxes/{sandbox}/processes/{process}", responses((status = 204, description = "It is gone")))]
pub async fn remove_process(
    mut target: Target,
    Segment(id): Segment<ProcessId>,
    Extension(attempt): Extension<Attempt>,
) -> Answer<StatusCode> {
    if id.is_main() {
        return Err(Error::invalid("the main process ends with its sandbox; stop that").into());
    }
    let id = &id;
    if attempt.begin_removal(find(&target.sandbox, id).await)?.is_some() {
        target.awake(|sandbox| async move { sandbox.retire(id).await }).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}
