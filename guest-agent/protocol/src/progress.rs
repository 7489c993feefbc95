//! A client's side of a process's channel: how far it has read, and how much it may write.

use bytes::Bytes;

use crate::close::{Close, CloseReason, Side};
use crate::exec::{Attached, ExitStatus, Offsets, Stream};
use crate::frame::{Frame, FrameError, MAX_DATA};
use crate::message::Message;

/// What a client learns about its process.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ProcessEvent {
    Output(Stream, Bytes),
    /// The process closed this stream and runs on.
    OutputEnd(Stream),
    /// The process ended, and all that it wrote before has been delivered.
    Exited(ExitStatus),
    /// All the kept output has been delivered, and the process runs on.
    CaughtUp,
}

#[derive(Debug)]
pub struct Progress {
    offsets: Offsets,
    credit: u32,
    input_closed: bool,
}

impl Progress {
    pub fn new(attached: &Attached) -> Self {
        Self { offsets: attached.from, credit: 0, input_closed: false }
    }

    /// Where to attach again to miss and repeat nothing.
    pub fn offsets(&self) -> Offsets {
        self.offsets
    }

    pub fn is_input_closed(&self) -> bool {
        self.input_closed
    }

    /// Takes in a frame. An error is the channel's end, and says nothing about the process.
    pub fn receive(&mut self, frame: Frame) -> Result<Option<ProcessEvent>, Close> {
        Ok(match frame {
            Frame::Output(stream, data) => {
                self.offsets[stream] = self.offsets[stream].saturating_add(data.len() as u64);
                Some(ProcessEvent::Output(stream, data))
            }
            Frame::Message(Message::OutputEnd(stream)) => Some(ProcessEvent::OutputEnd(stream)),
            Frame::Message(Message::Exited(exit)) => Some(ProcessEvent::Exited(exit.status)),
            Frame::Message(Message::Credit(more)) => {
                self.credit = self.credit.saturating_add(more);
                None
            }
            Frame::Message(Message::InputClosed) => {
                self.input_closed = true;
                None
            }
            Frame::Close(Close { reason: CloseReason::Finished, .. }) => Some(ProcessEvent::CaughtUp),
            Frame::Close(close) => return Err(close),
            _ => return Err(Close::violation(Side::Guest, FrameError::Unexpected)),
        })
    }

    /// How many of `wanted` bytes of input may be sent now, in one frame. `None` if no more ever may.
    pub fn spend(&mut self, wanted: usize) -> Option<usize> {
        let allowed = wanted.min(self.credit as usize).min(MAX_DATA);
        self.credit -= allowed as u32;
        (!self.input_closed).then_some(allowed)
    }
}
