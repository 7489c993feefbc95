//! What a client sends to a process: input, signals and sizes.

use std::time::Duration;

use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berth_client::{ProcessId, View};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::processes::{Selection, Selector, Terminal};
use super::rpc::{self, Messages};
use crate::error::{Answer, Kind};
use crate::front::Front;
use crate::hosted::Hosted;

const SIGKILL: u8 = 9;
const SIGTERM: u8 = 15;
/// For a process that waits for a device, and dies only afterwards.
const KILL_TIMEOUT: Duration = Duration::from_secs(20);

/// Both are in base64. A process has a terminal or a pipe, and gets either.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

impl Input {
    fn bytes(&self) -> Answer<Vec<u8>> {
        let (Self::Stdin(text) | Self::Pty(text)) = self;
        BASE64_STANDARD.decode(text).map_err(|error| Kind::Invalid.because(format!("the input is not base64: {error}")))
    }
}

/// A second writer would take the input from the first, so they take turns.
async fn write(front: &Front, hosted: &Hosted, id: &ProcessId, bytes: &[u8], end: bool) -> Answer<Value> {
    let _turn = front.turns.take(&format!("{}/{id}", hosted.sandbox.id())).await;
    hosted.sandbox.write_input(id, None, bytes, end).await?;
    Ok(json!({}))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SendInput {
    process: Selector,
    input: Input,
}

pub async fn send(front: &Front, hosted: &Hosted, request: SendInput) -> Answer<Value> {
    write(front, hosted, &request.process.running(hosted).await?, &request.input.bytes()?, false).await
}

pub async fn close(front: &Front, hosted: &Hosted, request: Selection) -> Answer<Value> {
    write(front, hosted, &request.process.running(hosted).await?, &[], true).await
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Streamed {
    Start(Selection),
    Data { input: Input },
    Keepalive(IgnoredAny),
}

pub async fn stream(front: &Front, hosted: &Hosted, mut messages: Messages) -> Answer<Response> {
    let out_of_turn = || Kind::Invalid.because("a stream of input has one `start`, at its beginning; send it so");
    let Streamed::Start(selection) = messages.first().await? else { return Err(out_of_turn()) };
    let id = selection.process.running(hosted).await?;
    while let Some(message) = messages.next().await? {
        match message {
            Streamed::Data { input } => _ = write(front, hosted, &id, &input.bytes()?, false).await?,
            Streamed::Keepalive(_) => {}
            Streamed::Start(_) => return Err(out_of_turn()),
        }
    }
    Ok(rpc::respond(futures_util::stream::iter([Ok(json!({}))])))
}

#[derive(Deserialize)]
enum Signal {
    #[serde(rename = "SIGNAL_SIGKILL")]
    Kill,
    #[serde(rename = "SIGNAL_SIGTERM")]
    Terminate,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SendSignal {
    process: Selector,
    signal: Signal,
}

/// After a kill, it returns once the process is gone.
pub async fn signal(hosted: &Hosted, request: SendSignal) -> Answer<Value> {
    let id = request.process.running(hosted).await?;
    match request.signal {
        Signal::Terminate => hosted.sandbox.signal(&id, SIGTERM).await?,
        Signal::Kill => {
            hosted.sandbox.signal(&id, SIGKILL).await?;
            let exit = hosted.sandbox.attach(&id, View::Exit).await?.wait();
            let late =
                |_| Kind::TimedOut.because("the process has been sent SIGKILL, and has not ended yet; wait for it");
            tokio::time::timeout(KILL_TIMEOUT, exit).await.map_err(late)??;
        }
    }
    Ok(json!({}))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Update {
    process: Selector,
    pty: Terminal,
}

pub async fn resize(hosted: &Hosted, request: Update) -> Answer<Value> {
    hosted.sandbox.resize(&request.process.running(hosted).await?, request.pty.into()).await?;
    Ok(json!({}))
}
