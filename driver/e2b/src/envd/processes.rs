//! Starts, lists and follows processes. Each is one of berth's, so it outlives its connection and the server.

use std::collections::BTreeMap;
use std::time::Duration;

use async_stream::try_stream;
use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berth_client::{
    Code, Exec, ExitStatus, Notes, Offsets, Position, Process, ProcessEvent, ProcessId, ProcessInfo, ProcessSpec,
    ProcessState, Sandbox, Stream, View, WindowSize, random,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tracing::warn;

use super::rpc::{self, Call};
use crate::account::Account;
use crate::error::{Answer, Kind, gone};
use crate::front::Front;
use crate::hosted::Hosted;
use crate::request::check_variables;

const ID_PREFIX: &str = "e2b-";
/// With more notes than this, those of processes that ended unseen are removed.
const FEW_NOTES: usize = 32;
/// berth remembers all of a command that is this short.
const SHORT_COMMAND: usize = 256;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Terminal {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Size {
    cols: u16,
    rows: u16,
}

impl From<Terminal> for WindowSize {
    fn from(Terminal { size }: Terminal) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selector {
    pid: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    pub process: Selector,
}

async fn all(hosted: &Hosted) -> Answer<impl DoubleEndedIterator<Item = ProcessInfo>> {
    Ok(hosted.sandbox.processes().await?.into_iter().filter(|process| process.id.to_string().starts_with(ID_PREFIX)))
}

impl Selector {
    /// The one that runs under that number, or else the last that did.
    async fn find(&self, hosted: &Hosted) -> Answer<ProcessInfo> {
        let named = all(hosted).await?.filter(|process| process.pid == Some(self.pid));
        let found = named.max_by_key(|process| (process.state == ProcessState::Running, process.generation));
        found.ok_or_else(|| Kind::NotFound.because(format!("process with pid {} not found; list them", self.pid)))
    }

    pub async fn running(&self, hosted: &Hosted) -> Answer<ProcessId> {
        match self.find(hosted).await? {
            ProcessInfo { id, state: ProcessState::Running, .. } => Ok(id),
            _ => Err(Kind::NotFound.because(format!("process with pid {} has ended; start another", self.pid))),
        }
    }
}

/// berth remembers only the start of a process's command. Its whole [`Config`] is noted under its id, for a listing.
fn notes(front: &Front, hosted: &Hosted) -> Notes {
    front.client().home().sandbox(hosted.name()).notes()
}

async fn note(notes: &Notes, hosted: &Hosted, id: &str, config: &Config) -> Answer<()> {
    let text = json!(config).to_string();
    if config.envs.is_empty() && config.cwd.is_none() && text.len() <= SHORT_COMMAND {
        return Ok(());
    }
    let mut stale = notes.names()?;
    if stale.len() > FEW_NOTES {
        for process in all(hosted).await?.filter(|process| process.state == ProcessState::Running) {
            stale.remove(&process.id.to_string());
        }
        stale.iter().filter(|name| name.starts_with(ID_PREFIX)).try_for_each(|name| notes.remove(name))?;
    }
    Ok(notes.write(id, text.as_bytes())?)
}

/// A note is not synced, so a host's crash can damage it.
fn noted(notes: &Notes, id: &ProcessId) -> Answer<Option<Config>> {
    let Some(note) = notes.read(&id.to_string())? else { return Ok(None) };
    let warn =
        |error: &serde_json::Error| warn!(%error, %id, "a process is listed without its variables and its folder");
    Ok(serde_json::from_slice(&note).inspect_err(warn).ok())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Start {
    process: Config,
    pty: Option<Terminal>,
    stdin: Option<bool>,
}

impl Config {
    fn spec(&self, hosted: &Hosted, account: &Account) -> Answer<ProcessSpec> {
        check_variables(&self.envs)?;
        let argv: Vec<String> = [&self.cmd].into_iter().chain(&self.args).cloned().collect();
        if self.cmd.is_empty() || argv.iter().chain(&self.cwd).any(|word| word.contains('\0')) {
            return Err(Kind::Invalid.because("the command is empty or has a zero byte; correct it"));
        }
        let is_unset = |name: &&str| hosted.options.env.iter().all(|(set, _)| set != name);
        let names = ["USER", "LOGNAME"].into_iter().filter(is_unset).map(|name| (name.into(), account.user.clone()));
        let workdir = match self.cwd.as_deref() {
            None | Some("") => hosted.workdir(account),
            Some(folder) => account.resolve(folder)?,
        };
        Ok(ProcessSpec {
            argv,
            env: names.chain(hosted.variables()).chain(self.envs.clone()).collect(),
            workdir: Some(workdir),
            user: Some(account.user.clone()),
            ..ProcessSpec::default()
        })
    }
}

pub async fn start(front: &Front, hosted: &Hosted, call: &Call, request: Start) -> Answer<Response> {
    let Start { process: config, pty, stdin } = request;
    let spec = ProcessSpec {
        stdin: pty.is_some() || stdin.unwrap_or(true),
        terminal: pty.map(Into::into),
        timeout: call.timeout,
        ..config.spec(hosted, &hosted.account(call.user.as_deref()).await?)?
    };
    let id = format!("{ID_PREFIX}{}", random::hex::<6>());
    let exec = Exec { id: Some(id.parse().expect("letters and digits are an id")), spec, ..Exec::default() };
    let process = match hosted.sandbox.start(exec, View::Follow { from: Position::START, input: false }).await {
        Err(error) if error.code() == Code::CommandNotFound => {
            return Err(Kind::Invalid.because(format!("{error}; use a template that has it")));
        }
        process => process?,
    };
    let notes = notes(front, hosted);
    if let Err(failure) = note(&notes, hosted, &id, &config).await {
        warn!("a process will be listed without its variables and its folder: {}", failure.message);
    }
    Ok(follow(Follower { sandbox: hosted.sandbox.clone(), process, notes, is_starter: true }, call.keepalive))
}

/// As in E2B, the output begins with what comes next.
pub async fn connect(front: &Front, hosted: &Hosted, call: &Call, request: Selection) -> Answer<Response> {
    let info = request.process.find(hosted).await?;
    let view = match info.state {
        ProcessState::Running => {
            let end = Offsets { stdout: info.stdout_bytes, stderr: info.stderr_bytes };
            View::Follow { from: end.into(), input: false }
        }
        ProcessState::Exited | ProcessState::Lost => View::Exit,
    };
    let process = hosted.sandbox.attach(&info.id, view).await?;
    let follower =
        Follower { sandbox: hosted.sandbox.clone(), process, notes: notes(front, hosted), is_starter: false };
    Ok(follow(follower, call.keepalive))
}

pub async fn list(front: &Front, hosted: &Hosted) -> Answer<Value> {
    let notes = notes(front, hosted);
    let mut listed = Vec::new();
    for process in all(hosted).await?.filter(|process| process.state == ProcessState::Running) {
        let noted = noted(&notes, &process.id)?;
        let mut argv = process.command.into_iter();
        let plain = || Config { cmd: argv.next().unwrap_or_default(), args: argv.collect(), ..Config::default() };
        // One that is still starting has no number.
        if let Some(pid) = process.pid {
            listed.push(json!({"pid": pid, "config": noted.unwrap_or_else(plain)}));
        }
    }
    Ok(json!({"processes": listed}))
}

struct Follower {
    sandbox: Sandbox,
    process: Process,
    notes: Notes,
    /// The process's timeout is this call's.
    is_starter: bool,
}

fn follow(mut follower: Follower, keepalive: Duration) -> Response {
    rpc::respond(try_stream! {
        yield json!({"event": {"start": {"pid": follower.process.pid()}}});
        let status = loop {
            let Ok(event) = tokio::time::timeout(keepalive, follower.process.next()).await else {
                yield json!({"event": {"keepalive": {}}});
                continue;
            };
            match event.map_err(gone)? {
                ProcessEvent::Output(stream, data) => {
                    yield json!({"event": {"data": {follower.name_of(stream): BASE64_STANDARD.encode(data)}}});
                }
                ProcessEvent::Exited(status) => break status,
                ProcessEvent::OutputEnd(_) | ProcessEvent::CaughtUp => {}
            }
        };
        let end = follower.conclude(status).await?;
        yield json!({"event": {"end": end}});
    })
}

impl Follower {
    fn name_of(&self, stream: Stream) -> String {
        if self.process.has_terminal() { "pty".into() } else { stream.to_string() }
    }

    async fn conclude(&mut self, status: ExitStatus) -> Answer<Value> {
        if let Err(error) = self.notes.remove(&self.process.id().to_string()) {
            warn!(%error, "cannot remove the note of a process");
        }
        if status.timed_out && self.is_starter {
            return Err(Kind::TimedOut.because("the command was killed at its timeout"));
        }
        if !status.success() {
            // A sandbox that ends by its timeout signals its processes first. To E2B that is no status of theirs.
            self.sandbox.ready().await.map_err(gone)?;
        }
        Ok(end(status))
    }
}

fn end(status: ExitStatus) -> Value {
    let words = match status {
        ExitStatus { oom_killed: true, .. } => "killed: out of memory".into(),
        ExitStatus { exit_code: Some(code), .. } => format!("exit status {code}"),
        ExitStatus { signal: Some(9), .. } => "signal: killed".into(),
        ExitStatus { signal, .. } => format!("signal: {}", signal.unwrap_or_default()),
    };
    let code = status.exit_code.map_or(-1, i32::from);
    let mut end = json!({"exitCode": code, "exited": status.exit_code.is_some(), "status": words});
    if code != 0 {
        end["error"] = json!(words);
    }
    end
}
