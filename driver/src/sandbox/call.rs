//! What a client asks of a keeper, as JSON in the `Open` frame of a connection.
//!
//! A call that opens a channel goes on in the agent's protocol. Any other is answered with JSON in `Output` frames
//! and a `Close`, or with a refusal.

use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_protocol::frame::{Frame, FrameError, MAX_DATA};
use berth_protocol::message::{CopyJob, Message};
use berth_runtime::fd::Fd;
use berth_runtime::link::{FrameWriter, Link, LinkError};
use bytes::Bytes;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Close, CloseReason, Error, Name, Port, ProcessId, ProcessSpec, Result, Side, Stream, View};

/// What becomes of a process whose client is killed or loses its channel.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnDisconnect {
    #[default]
    Keep,
    Kill,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope {
    /// The sandbox's id and the generation that the caller means. No other may answer.
    pub sandbox: String,
    pub generation: u64,
    pub call: Call,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    /// Answered once the sandbox has booted.
    Ready,
    /// From whoever launched the keeper: starts the main process.
    Main {
        view: View,
        on_disconnect: OnDisconnect,
    },
    /// `durable` if the caller chose the id, and so may ask again in a later generation.
    Start {
        id: ProcessId,
        durable: bool,
        spec: ProcessSpec,
        view: View,
        on_disconnect: OnDisconnect,
    },
    Attach {
        id: ProcessId,
        view: View,
    },
    Copy(CopyJob),
    Ssh {
        authorized: [u8; 32],
    },
    Connect {
        port: u16,
    },
    /// Listens for as long as the connection lasts.
    Forward(Port),
    Signal {
        id: ProcessId,
        signal: u8,
    },
    Status,
    Processes,
    Channels,
    Events,
    Stats,
    KernelLog,
    Pause(bool),
    Snapshot(PathBuf),
    Stop(Duration),
    /// For tests of debug builds: ends a supervised task of the keeper or the agent.
    Sabotage {
        task: String,
        in_guest: bool,
        panic: bool,
    },
}

impl Envelope {
    pub fn frame(&self) -> Result<Frame> {
        Ok(Frame::Open(serde_json::to_vec(self).map_err(io::Error::from)?.into()))
    }

    pub fn parse(frame: Frame) -> Result<Self, FrameError> {
        let Frame::Open(body) = frame else { return Err(FrameError::Unexpected) };
        serde_json::from_slice(&body).map_err(|_| FrameError::Malformed)
    }
}

/// A Unix socket connects at once or not at all, so the request need not wait for a turn of the event loop.
pub fn connect_now(path: &Path) -> io::Result<Fd> {
    let fd = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)?;
    connect(fd.as_raw_fd(), &UnixAddr::new(path)?)?;
    Fd::from_nonblocking(fd)
}

pub fn queue_bytes(writer: &mut FrameWriter, mut bytes: Bytes) -> Result<(), FrameError> {
    while !bytes.is_empty() {
        writer.queue(Frame::Output(Stream::Stdout, bytes.split_to(bytes.len().min(MAX_DATA))))?;
    }
    Ok(())
}

pub async fn reply(link: &mut Link, answer: &impl Serialize) -> Result<(), LinkError> {
    queue_bytes(&mut link.writer, serde_json::to_vec(answer).map_err(io::Error::from)?.into())?;
    link.send(Close::new(CloseReason::Finished, Side::Host)).await
}

/// The next part of an answer; `None` at its end.
pub async fn next_part(link: &mut Link, sandbox: &Name) -> Result<Option<Bytes>> {
    let close = match link.next().await {
        Ok(Frame::Output(_, part)) => return Ok(Some(part)),
        Ok(Frame::Close(Close { reason: CloseReason::Finished, .. })) => return Ok(None),
        Ok(Frame::Message(Message::Refused(refusal))) => return Err(refusal.into()),
        other => unexpected(other),
    };
    Err(Error::Disconnected { sandbox: sandbox.clone(), close })
}

/// Why a channel is over, given what came instead of the frame that was due.
pub fn unexpected(instead: Result<Frame, LinkError>) -> Close {
    match instead {
        Ok(Frame::Close(close)) => close,
        Ok(_) => Close::violation(Side::Host, FrameError::Unexpected),
        Err(LinkError::Frame(error)) if error != FrameError::Truncated => Close::violation(Side::Host, error),
        Err(_) => Close::new(CloseReason::Disconnected, Side::Host).because("the keeper has ended"),
    }
}

pub async fn answer<T: DeserializeOwned>(link: &mut Link, sandbox: &Name) -> Result<T> {
    let mut json = Vec::new();
    while let Some(part) = next_part(link, sandbox).await? {
        json.extend(part);
    }
    Ok(serde_json::from_slice(&json).map_err(io::Error::from)?)
}
