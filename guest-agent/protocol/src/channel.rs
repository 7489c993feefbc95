//! The lifecycle of a channel: `opening → open → half_closed → closed`, with exactly one reason.

use serde::{Deserialize, Serialize};

use crate::close::{Close, CloseReason, Side};
use crate::exec::Stream;
use crate::frame::{Frame, FrameError};
use crate::message::Message;
use crate::refusal::Refusal;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChannelKind {
    Exec,
    Ssh,
    Forward,
    Egress,
    Copy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChannelState {
    Opening,
    Open,
    HalfClosed,
    Closed,
}

/// Follows the frames that cross the keeper, and decides when and why the channel is over.
#[derive(Debug, Clone, Default)]
pub struct Channel {
    /// A process's channel ends with its status. Any other ends when both directions have.
    carries_process: bool,
    opened: bool,
    input_ended: bool,
    output_ended: bool,
    first_to_end: Option<Side>,
    close: Option<Close>,
    pub bytes_in: u64,
    pub bytes_out: u64,
}

impl Channel {
    pub fn new(kind: ChannelKind) -> Self {
        Self { carries_process: matches!(kind, ChannelKind::Exec | ChannelKind::Copy), ..Self::default() }
    }

    pub fn state(&self) -> ChannelState {
        match self {
            Self { close: Some(_), .. } => ChannelState::Closed,
            Self { opened: false, .. } => ChannelState::Opening,
            Self { first_to_end: Some(_), .. } => ChannelState::HalfClosed,
            _ => ChannelState::Open,
        }
    }

    pub fn carries_process(&self) -> bool {
        self.carries_process
    }

    pub fn output_ended(&self) -> bool {
        self.output_ended
    }

    pub fn closed(&self) -> Option<&Close> {
        self.close.as_ref()
    }

    /// Closes the channel. The first reason stands.
    pub fn close(&mut self, close: Close) -> &Close {
        self.close.get_or_insert(close)
    }

    /// Notes a frame that the client sent. An error means that it must not be passed on.
    pub fn from_client(&mut self, frame: &Frame) -> Result<(), FrameError> {
        match frame {
            Frame::Input(data) if !self.input_ended => self.bytes_in += data.len() as u64,
            Frame::Message(Message::InputEnd) if !self.input_ended => {
                self.input_ended = true;
                self.ended(Side::Client);
            }
            Frame::Message(Message::Resize(_) | Message::CloseOutput(_) | Message::Leave) if self.carries_process => {}
            Frame::Close(close) => {
                self.close(Close { by: Side::Client, ..close.clone() });
            }
            _ => return Err(self.violated(Side::Client)),
        }
        Ok(())
    }

    /// Notes a frame that the guest sent. An error means that it must not be passed on.
    pub fn from_guest(&mut self, frame: &Frame) -> Result<(), FrameError> {
        let process = self.carries_process;
        match (self.opened, frame) {
            (false, Frame::Message(Message::Attached(_))) if process => self.opened = true,
            (false, Frame::Message(Message::Accepted)) if !process => self.opened = true,
            (false, Frame::Message(Message::Refused(refusal))) => self.refuse(refusal, Side::Guest),
            (true, Frame::Output(_, data)) if !self.output_ended => self.bytes_out += data.len() as u64,
            (true, Frame::Message(Message::Credit(_) | Message::InputClosed | Message::OutputEnd(_))) if process => {}
            (true, Frame::Message(Message::Exited(_))) if process => {
                self.close(Close::new(CloseReason::Exited, Side::Guest));
            }
            (true, Frame::Message(Message::OutputEnd(Stream::Stdout))) if !self.output_ended => {
                self.output_ended = true;
                self.ended(Side::Guest);
            }
            (_, Frame::Close(close)) => {
                // Only the agent can tell how an SSH client left, so it may name the client. Never the host.
                let by = if close.by == Side::Host { Side::Guest } else { close.by };
                self.close(Close { by, ..close.clone() });
            }
            _ => return Err(self.violated(Side::Guest)),
        }
        Ok(())
    }

    /// Counts more data of the frame that was last noted from that side.
    pub fn count(&mut self, from: Side, bytes: usize) {
        let total = if from == Side::Client { &mut self.bytes_in } else { &mut self.bytes_out };
        *total += bytes as u64;
    }

    pub fn refuse(&mut self, refusal: &Refusal, by: Side) {
        self.close(Close::new(CloseReason::Refused, by).because(refusal));
    }

    /// The side whose direction ended first, once both have.
    pub fn drained(&self) -> Option<Side> {
        self.first_to_end.filter(|_| self.input_ended && self.output_ended)
    }

    fn ended(&mut self, side: Side) {
        self.first_to_end.get_or_insert(side);
    }

    fn violated(&mut self, by: Side) -> FrameError {
        self.close(Close::violation(by, FrameError::Unexpected));
        FrameError::Unexpected
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_direction_of_a_stream_ends_by_itself() {
        let mut channel = Channel::new(ChannelKind::Forward);
        assert_eq!(channel.state(), ChannelState::Opening);
        channel.from_guest(&Message::Accepted.into()).unwrap();
        channel.from_client(&Message::InputEnd.into()).unwrap();
        assert_eq!(channel.state(), ChannelState::HalfClosed);
        channel.from_guest(&Frame::Output(Stream::Stdout, "late answer".into())).unwrap();
        assert_eq!(channel.drained(), None);
        channel.from_guest(&Message::OutputEnd(Stream::Stdout).into()).unwrap();
        assert_eq!((channel.drained(), channel.bytes_out), (Some(Side::Client), 11));
    }

    #[test]
    fn output_before_the_answer_is_a_violation() {
        let mut channel = Channel::new(ChannelKind::Exec);
        assert!(channel.from_guest(&Frame::Output(Stream::Stdout, "x".into())).is_err());
        assert_eq!(channel.closed().map(|c| (c.reason, c.by)), Some((CloseReason::ProtocolError, Side::Guest)));
    }

    #[test]
    fn a_guest_cannot_blame_the_host() {
        let mut channel = Channel::new(ChannelKind::Ssh);
        channel.from_guest(&Close::new(CloseReason::Reset, Side::Host).into()).unwrap();
        assert_eq!(channel.closed().unwrap().by, Side::Guest);
    }
}
