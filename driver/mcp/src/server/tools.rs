//! What an agent can call. No argument reaches an option of a sandbox.

use std::sync::Arc;
use std::time::Duration;

use berth_client::{
    Code, Error, Exec, FileEntry, FileKind, Files, Offsets, ProcessId, ProcessSpec, Refusal, Result, Sandbox, View,
    WindowSize,
};
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{CallToolResult, ContentBlock, Implementation, ServerCapabilities, ServerConfig};
use rmcp::{ServerHandler, tool, tool_handler, tool_router};
use serde_json::{Value, json};

use super::excerpt::{self, Cut};
use super::fleet::Fleet;
use super::requests::*;
use super::text_files;

const DEFAULT_WAIT: f64 = 30.0;
/// For a process to take what is sent to it.
const INPUT_TIMEOUT: Duration = Duration::from_secs(30);
const TERMINAL: WindowSize = WindowSize { rows: 40, columns: 120 };
const MAX_SHOWN_ENTRIES: usize = 500;
const SIGKILL: u8 = 9;
const INSTRUCTIONS: &str = "Runs code in Linux virtual machines. Call create_sandbox first, and give its name to the other \
    tools. A process outlives the call that starts it. The operator has fixed the image, the shared folders and the network.";

pub struct Tools(pub Arc<Fleet>);

/// A failure is a result too, so that the agent reads it.
async fn answer(work: impl Future<Output = Result<Value>>) -> CallToolResult {
    match work.await {
        Ok(value) => CallToolResult::structured(value),
        Err(error) => CallToolResult::error(vec![ContentBlock::text(format!("{}: {}", error.code(), explain(&error)))]),
    }
}

/// An agent cannot run berth's commands, which the usual remedies name.
fn explain(error: &Error) -> String {
    match error {
        Error::Refused(Refusal::NoSuchProcess(id)) => {
            format!("there is no process {id}; give an id that run has given")
        }
        Error::ChannelLost { close, .. } | Error::Disconnected { close, .. } => {
            format!(
                "the call was cut off ({close}), and may have had its effect; call again, which starts the sandbox if need be"
            )
        }
        _ => error.to_string(),
    }
}

fn seconds(time: f64) -> Result<Duration> {
    let duration = Duration::try_from_secs_f64(time).ok().filter(|duration| duration.as_secs() <= u32::MAX.into());
    duration.ok_or_else(|| Error::invalid(format!("{time} is no number of seconds; give one such as 30")))
}

fn process_id(text: &str) -> Result<ProcessId> {
    text.parse().map_err(Error::invalid)
}

/// The report that follows tells how it has ended, if it has.
async fn wait(sandbox: &Sandbox, id: &ProcessId, patience: Duration) -> Result {
    match tokio::time::timeout(patience, async { sandbox.attach(id, View::Exit).await?.wait().await }).await {
        Ok(Err(error)) if !matches!(error.code(), Code::ProcessLost | Code::ChannelLost) => Err(error),
        _ => Ok(()),
    }
}

fn describe(entry: &FileEntry) -> Value {
    let kind = match entry.kind {
        FileKind::File => "file",
        FileKind::Folder => "folder",
        FileKind::Link => "link",
        FileKind::Other => "other",
    };
    json!({ "path": entry.path, "type": kind, "size": entry.size })
}

impl Tools {
    async fn files(&self, sandbox: &str) -> Result<Files> {
        self.0.running(sandbox).await?.files(None).await
    }
}

#[tool_router]
impl Tools {
    /// Creates a sandbox, and gives its name. It is removed when this server ends, unless it is to be kept.
    #[tool]
    async fn create_sandbox(&self, Parameters(Create { name, keep }): Parameters<Create>) -> CallToolResult {
        answer(async {
            let (sandbox, is_kept) = self.0.create(name.map(TryFrom::try_from).transpose()?, keep).await?;
            Ok(json!({ "sandbox": sandbox.name(), "kept": is_kept }))
        })
        .await
    }

    /// Lists the sandboxes.
    #[tool(annotations(read_only_hint = true))]
    async fn list_sandboxes(&self) -> CallToolResult {
        answer(async {
            let mut sandboxes = Vec::new();
            for (name, is_kept) in self.0.members()? {
                let info = self.0.client.info(&name).await?;
                sandboxes.push(json!({ "sandbox": name, "state": info.state, "image": info.image, "kept": is_kept }));
            }
            Ok(json!({ "sandboxes": sandboxes }))
        })
        .await
    }

    /// Removes a sandbox, with all its processes and files.
    #[tool]
    async fn remove_sandbox(&self, Parameters(OfSandbox { sandbox }): Parameters<OfSandbox>) -> CallToolResult {
        answer(async { self.0.remove(&self.0.find(&sandbox)?).await.map(|()| json!({ "removed": sandbox })) }).await
    }

    /// Runs a shell command, and waits a while for its end. If it takes longer, it runs on, and read_output has the
    /// rest. Long output is cut in the middle.
    #[tool]
    async fn run(&self, Parameters(run): Parameters<Run>) -> CallToolResult {
        answer(async {
            let patience = seconds(run.wait_seconds.unwrap_or(DEFAULT_WAIT))?;
            let spec = ProcessSpec {
                argv: vec!["/bin/sh".into(), "-c".into(), run.command],
                workdir: run.workdir,
                stdin: run.stdin,
                terminal: run.terminal.then_some(TERMINAL),
                timeout: run.timeout_seconds.map(seconds).transpose()?,
                ..ProcessSpec::default()
            };
            let sandbox = self.0.running(&run.sandbox).await?;
            let id = sandbox.spawn_detached(Exec { spec, ..Exec::default() }).await?;
            wait(&sandbox, &id, patience).await?;
            excerpt::report(&sandbox, &id, Offsets::default(), Cut::Middle).await
        })
        .await
    }

    /// Reads a process's state, and up to 16 KiB of each of its streams from an offset. The answer has the next offsets.
    #[tool(annotations(read_only_hint = true))]
    async fn read_output(&self, Parameters(read): Parameters<ReadOutput>) -> CallToolResult {
        answer(async {
            let sandbox = self.0.running(&read.sandbox).await?;
            let id = process_id(&read.process)?;
            if let Some(patience) = read.wait_seconds {
                wait(&sandbox, &id, seconds(patience)?).await?;
            }
            excerpt::report(&sandbox, &id, Offsets { stdout: read.stdout_offset, stderr: read.stderr_offset }, Cut::End)
                .await
        })
        .await
    }

    /// Writes to a process that was run with stdin or terminal.
    #[tool]
    async fn send_input(&self, Parameters(input): Parameters<SendInput>) -> CallToolResult {
        answer(async {
            let sandbox = self.0.running(&input.sandbox).await?;
            let id = process_id(&input.process)?;
            let sent =
                tokio::time::timeout(INPUT_TIMEOUT, sandbox.write_input(&id, None, input.text.as_bytes(), input.close));
            let why = "the process reads none of its input, and has got only a part; read its output";
            let given = sent.await.map_err(|_| Error::new(Code::GuestUnresponsive, why))??;
            Ok(json!({ "input_bytes": given }))
        })
        .await
    }

    /// Kills a process, with all that it has started. Its output stays.
    #[tool]
    async fn kill_process(&self, Parameters(OfProcess { sandbox, process }): Parameters<OfProcess>) -> CallToolResult {
        answer(async {
            self.0.running(&sandbox).await?.signal_tree(&process_id(&process)?, SIGKILL).await?;
            Ok(json!({ "killed": process }))
        })
        .await
    }

    /// Reads up to 64 KiB of a text file. If there is more, the answer has the next offset.
    #[tool(annotations(read_only_hint = true))]
    async fn read_file(&self, Parameters(read): Parameters<ReadFile>) -> CallToolResult {
        answer(async { text_files::page(&self.files(&read.sandbox).await?, &read.path, read.offset).await }).await
    }

    /// Writes a whole file, and makes its folders.
    #[tool]
    async fn write_file(&self, Parameters(write): Parameters<WriteFile>) -> CallToolResult {
        let _turn = self.0.writing.lock().await;
        answer(async {
            Ok(describe(&self.files(&write.sandbox).await?.write(&write.path, None, write.content.as_bytes()).await?))
        })
        .await
    }

    /// Replaces some exact text in a file.
    #[tool]
    async fn edit_file(&self, Parameters(edit): Parameters<EditFile>) -> CallToolResult {
        let _turn = self.0.writing.lock().await;
        answer(async { text_files::edit(&self.files(&edit.sandbox).await?, &edit).await }).await
    }

    /// Lists up to 500 entries of a folder, and counts those that are left out.
    #[tool(annotations(read_only_hint = true))]
    async fn list_files(&self, Parameters(list): Parameters<ListFiles>) -> CallToolResult {
        answer(async {
            let entries = self.files(&list.sandbox).await?.list(&list.path, list.depth.map_or(1, Into::into)).await?;
            let shown: Vec<_> = entries.iter().take(MAX_SHOWN_ENTRIES).map(describe).collect();
            Ok(json!({ "left_out": entries.len() - shown.len(), "entries": shown }))
        })
        .await
    }

    /// Gives an address on the user's own machine that leads to a TCP port in the sandbox, while this server runs.
    #[tool]
    async fn expose_port(&self, Parameters(ExposePort { sandbox, port }): Parameters<ExposePort>) -> CallToolResult {
        answer(async {
            let address = self.0.expose(&self.0.running(&sandbox).await?, port.get()).await?;
            Ok(json!({ "address": address, "url": format!("http://{address}") }))
        })
        .await
    }
}

#[tool_handler]
impl ServerHandler for Tools {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("berth", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }
}
