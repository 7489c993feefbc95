//! One direction of a connection.

use berth_protocol::{Frame, FrameError};
use bytes::BytesMut;

#[derive(Default)]
pub struct Wire {
    in_flight: BytesMut,
    arrived: BytesMut,
    ended: bool,
}

pub enum Read {
    Frame(Frame),
    Nothing,
    End(Option<FrameError>),
}

impl Wire {
    pub fn send(&mut self, frame: impl Into<Frame>) {
        let (header, payload) = frame.into().encode().unwrap();
        if !self.ended {
            self.in_flight.extend_from_slice(&[&header[..], &payload].concat());
        }
    }

    /// Whether a writer would have to wait.
    pub fn is_full(&self) -> bool {
        self.in_flight.len() + self.arrived.len() > 200 && !self.ended
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }

    /// What was sent still arrives.
    pub fn end(&mut self) {
        self.ended = true;
    }

    pub fn cut(&mut self, random: &mut fastrand::Rng) {
        self.in_flight.truncate(random.usize(..=self.in_flight.len()));
        self.end();
    }

    /// Lets up to `bytes` more arrive, and reads.
    pub fn read(&mut self, bytes: usize) -> Read {
        let piece = self.in_flight.split_to(bytes.min(self.in_flight.len()));
        self.arrived.extend_from_slice(&piece);
        match Frame::decode(&mut self.arrived) {
            Ok(Some(frame)) => Read::Frame(frame),
            Ok(None) if !self.ended || !self.in_flight.is_empty() => Read::Nothing,
            Ok(None) => Read::End((!self.arrived.is_empty()).then_some(FrameError::Truncated)),
            Err(error) => Read::End(Some(error)),
        }
    }
}

/// Both directions of a connection. `up` leads towards the guest.
#[derive(Default)]
pub struct Hop {
    pub up: Wire,
    pub down: Wire,
}

impl Hop {
    pub fn end(&mut self) {
        self.up.end();
        self.down.end();
    }

    pub fn cut(&mut self, random: &mut fastrand::Rng) {
        self.up.cut(random);
        self.down.cut(random);
    }
}

/// From a client through the keeper to the agent.
#[derive(Default)]
pub struct Connection {
    pub client: Hop,
    pub guest: Hop,
}
