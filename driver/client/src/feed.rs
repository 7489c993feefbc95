//! Acts on a process for a client that keeps no channel to it.

use berth_model::{
    Capability, CloseReason, Code, Error, ProcessEvent, ProcessId, ProcessState, Refusal, Result, View, WindowSize,
};
use berth_protocol::Message;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWriteExt};
use tracing::debug;

use crate::input::Input;
use crate::process::Process;
use crate::sandbox::Sandbox;

/// How far the bytes of one call have got.
struct Feed {
    /// Those that the process has already, and which are still to be passed over.
    to_skip: u64,
    /// Where its input stands once it has all that was sent.
    offset: u64,
    has_sent_all: bool,
}

impl Feed {
    /// Only a failure of `data` is an error. That of the channel shows on its other side.
    async fn send(&mut self, mut data: impl AsyncBufRead + Unpin, input: &mut Input, end: bool) -> Result {
        loop {
            let piece =
                data.fill_buf().await.map_err(|error| Error::invalid(format!("the input broke off: {error}")))?;
            let count = if piece.is_empty() {
                break;
            } else if self.to_skip > 0 {
                let count = self.to_skip.min(piece.len() as u64);
                self.to_skip -= count;
                count as usize
            } else if let Ok(count) = input.write(piece).await {
                self.offset += count as u64;
                count
            } else {
                return Ok(());
            };
            data.consume(count);
        }
        self.has_sent_all = true;
        if end && let Err(error) = input.shutdown().await {
            debug!(%error, "the channel ended before the input");
        }
        Ok(())
    }
}

fn input_closed(id: &ProcessId) -> Error {
    Error::new(Code::InputClosed, format!("process {id} takes no more input; start one with its standard input open"))
}

/// Returns once the guest has all that was sent on the channel.
async fn leave(process: &mut Process) -> Result<ProcessEvent> {
    process.send(Message::Leave);
    let mut input = process.input();
    let (flushed, last) = tokio::join!(input.flush(), process.next());
    if let Err(error) = flushed {
        debug!(%error, "the channel ended before its client left");
    }
    last
}

impl Sandbox {
    /// Gives a process `data`, which is its input from `offset` on, or else what comes next. What it has already is
    /// passed over, so this can be repeated. Returns how much it has by then.
    pub async fn write_input(
        &self,
        id: &ProcessId,
        offset: Option<u64>,
        data: impl AsyncBufRead + Unpin,
        end: bool,
    ) -> Result<u64> {
        self.require_of_guest(Capability::Feeding).await?;
        let mut process = self.attach(id, View::Input).await?;
        if end && process.has_terminal() {
            return Err(Error::invalid(format!("process {id} has a terminal, whose input has no end; send it Ctrl-D")));
        }
        let given = process.input_offset();
        let Some(to_skip) = given.checked_sub(offset.unwrap_or(given)) else {
            return Err(self.beyond_input(id, given).await?);
        };
        let mut feed = Feed { to_skip, offset: given, has_sent_all: false };
        let mut input = process.input();
        let ended_first = {
            let mut send = std::pin::pin!(feed.send(data, &mut input, end));
            tokio::select! {
                sent = &mut send => sent.map(|()| None)?,
                // What is left may be only what the process has already.
                last = process.next() => send.await.map(|()| Some(last))?,
            }
        };
        let last = match ended_first {
            Some(last) => last,
            None => leave(&mut process).await,
        };
        let given = match last {
            Ok(ProcessEvent::CaughtUp) if !process.is_input_closed() => feed.offset,
            Ok(_) => self.attach(id, View::Nothing).await?.input_offset(),
            Err(Error::ChannelLost { close, .. }) if close.reason == CloseReason::Refused => {
                return Err(Refusal::InputBusy.into());
            }
            Err(error) => return Err(error),
        };
        if feed.has_sent_all && given >= feed.offset { Ok(given) } else { Err(input_closed(id)) }
    }

    async fn beyond_input(&self, id: &ProcessId, given: u64) -> Result<Error> {
        if self.process(id).await?.is_some_and(|process| process.state != ProcessState::Running) {
            return Ok(input_closed(id));
        }
        Ok(Error::new(Code::BeyondInput, format!("process {id} has only {given} bytes of input; send it from there")))
    }

    /// Returns once the guest has done so.
    pub async fn resize(&self, id: &ProcessId, size: WindowSize) -> Result {
        self.require_of_guest(Capability::Feeding).await?;
        let mut process = self.attach(id, View::Exit).await?;
        process.remote().resize(size);
        match leave(&mut process).await? {
            ProcessEvent::Exited(_) => Err(Error::new(Code::ProcessEnded, format!("process {id} has ended"))),
            _ if process.has_terminal() => Ok(()),
            _ => Err(Error::invalid(format!("process {id} has no terminal; start one that has"))),
        }
    }
}
