//! Runs the scripts under `guest`, each of which prints one word once it is ready.

use std::time::Duration;

use berth_client::{Exec, ProcessEvent, ProcessId, ProcessSpec, Sandbox, Stream};

use crate::error::{Answer, Kind};

pub const ROOT: &str = "0";
const READY_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_COMPLAINT: usize = 4 << 10;

pub struct Script {
    pub id: Option<ProcessId>,
    pub argv: Vec<String>,
    /// The script is among these, since as an argument it would fill `berth procs`.
    pub env: Vec<(String, String)>,
}

impl Script {
    /// As root. It runs on afterwards, if it likes.
    pub async fn run_until_ready(self, sandbox: &Sandbox) -> Answer<()> {
        let Self { id, argv, env } = self;
        let spec = ProcessSpec { argv, env, workdir: Some("/".into()), user: Some(ROOT.into()), ..Default::default() };
        let ready = tokio::time::timeout(READY_TIMEOUT, first_word(sandbox, Exec { id, spec, ..Exec::default() }));
        ready.await.map_err(|_| Kind::Internal.because("it was not ready after 5 minutes"))?
    }
}

async fn first_word(sandbox: &Sandbox, exec: Exec) -> Answer<()> {
    let mut process = sandbox.spawn(exec).await?;
    let mut complaint = Vec::new();
    loop {
        match process.next().await? {
            ProcessEvent::Output(Stream::Stdout, _) => {
                process.remote().detach();
                return Ok(());
            }
            ProcessEvent::Output(Stream::Stderr, text) if complaint.len() < MAX_COMPLAINT => complaint.extend(text),
            ProcessEvent::Exited(status) => {
                let complaint = String::from_utf8_lossy(&complaint);
                let last = complaint.trim().lines().last().unwrap_or_default();
                return Err(Kind::Invalid.because(format!("status {}: {last}", status.code())));
            }
            _ => {}
        }
    }
}
