//! Framing: a kind byte, a 24-bit little-endian length, and the payload.
//!
//! The header, the version that leads `Open` and the whole of `Close` are the same in every protocol
//! version, so that peers of different versions can tell each other why they part.

use bytes::{Buf, Bytes, BytesMut};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::close::{Close, CloseReason, Side};
use crate::exec::Stream;
use crate::message::Message;
use crate::version::OLDEST_VERSION;

pub const HEADER_LEN: usize = 4;
/// The largest payload of a data frame.
pub const MAX_DATA: usize = 256 << 10;
/// The largest payload of any other frame.
pub const MAX_MESSAGE: usize = 2 << 20;

const OPEN: u8 = 1;
const CLOSE: u8 = 2;
const MESSAGE: u8 = 3;
const INPUT: u8 = 4;
const STDOUT: u8 = 5;
const STDERR: u8 = 6;

#[derive(Debug, Clone, PartialEq)]
pub enum Frame {
    /// The first frame of a connection: what the opener wants.
    Open(Bytes),
    /// The last frame of a connection.
    Close(Close),
    Message(Message),
    /// Bytes from the client to the guest.
    Input(Bytes),
    /// Bytes from the guest to the client. A plain byte stream uses `Stdout`.
    Output(Stream, Bytes),
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("unknown frame kind {0}")]
    Kind(u8),
    #[error("a frame of {len} bytes exceeds the limit of {limit}")]
    Oversized { len: usize, limit: usize },
    #[error("the peer needs protocol version {0} or later; upgrade berth")]
    Version(u16),
    #[error("a frame is malformed")]
    Malformed,
    #[error("the connection ended in the middle of a frame")]
    Truncated,
    #[error("a frame arrived out of turn")]
    Unexpected,
}

impl From<Message> for Frame {
    fn from(message: Message) -> Self {
        Self::Message(message)
    }
}

impl From<Close> for Frame {
    fn from(close: Close) -> Self {
        Self::Close(close)
    }
}

impl Frame {
    /// An `Open` frame between keeper and agent.
    pub fn open(request: &impl Serialize) -> Self {
        Self::Open(to_postcard(request))
    }

    /// The header and the payload, apart so that data need not be copied.
    pub fn encode(self) -> Result<([u8; HEADER_LEN], Bytes), FrameError> {
        self.encode_start(0)
    }

    /// As [`Frame::encode`], for a frame whose payload goes on for `more` bytes.
    pub fn encode_start(self, more: usize) -> Result<([u8; HEADER_LEN], Bytes), FrameError> {
        let (kind, payload) = match self {
            Self::Open(body) => (OPEN, [&OLDEST_VERSION.to_le_bytes()[..], &body].concat().into()),
            Self::Close(close) => (CLOSE, to_postcard(&(close.reason, close.by, close.detail))),
            Self::Message(message) => (MESSAGE, to_postcard(&message)),
            Self::Input(data) => (INPUT, data),
            Self::Output(Stream::Stdout, data) => (STDOUT, data),
            Self::Output(Stream::Stderr, data) => (STDERR, data),
        };
        let len = payload.len() + more;
        check(kind, len)?;
        let [low, middle, high, ..] = len.to_le_bytes();
        Ok(([kind, low, middle, high], payload))
    }

    /// How many more bytes `buffer` needs to hold one whole frame. A bad header fails at once.
    pub fn missing(buffer: &[u8]) -> Result<usize, FrameError> {
        let Some(&[kind, low, middle, high]) = buffer.first_chunk() else {
            return Ok(HEADER_LEN - buffer.len());
        };
        let len = u32::from_le_bytes([low, middle, high, 0]) as usize;
        check(kind, len)?;
        Ok((HEADER_LEN + len).saturating_sub(buffer.len()))
    }

    /// Takes the first frame off `buffer`, if it is all there.
    pub fn decode(buffer: &mut BytesMut) -> Result<Option<Self>, FrameError> {
        if Self::missing(buffer)? > 0 {
            return Ok(None);
        }
        let len = (&buffer[1..]).get_uint_le(3) as usize;
        Self::decode_start(buffer.split_to(HEADER_LEN + len).freeze()).map(Some)
    }

    pub fn starts_with_data(buffer: &[u8]) -> bool {
        matches!(buffer, [INPUT | STDOUT | STDERR, ..])
    }

    /// The frame with this header, which [`Frame::missing`] has checked, and as much of its payload as follows that.
    pub fn decode_start(mut bytes: Bytes) -> Result<Self, FrameError> {
        let mut payload = bytes.split_off(HEADER_LEN);
        Ok(match bytes[0] {
            OPEN => match payload.try_get_u16_le().map_err(|_| FrameError::Malformed)? {
                OLDEST_VERSION => Self::Open(payload),
                other => return Err(FrameError::Version(other)),
            },
            CLOSE => {
                let (reason, by, detail): (CloseReason, Side, &str) = from_postcard(&payload)?;
                Self::Close(Close::new(reason, by).because(detail))
            }
            MESSAGE => Self::Message(from_postcard(&payload)?),
            INPUT => Self::Input(payload),
            STDOUT => Self::Output(Stream::Stdout, payload),
            _ => Self::Output(Stream::Stderr, payload),
        })
    }

    /// The body of an `Open` frame between keeper and agent.
    pub fn into_open<T: DeserializeOwned>(self) -> Result<T, FrameError> {
        match self {
            Self::Open(body) => from_postcard(&body),
            _ => Err(FrameError::Unexpected),
        }
    }
}

fn check(kind: u8, len: usize) -> Result<(), FrameError> {
    let limit = match kind {
        OPEN | CLOSE | MESSAGE => MAX_MESSAGE,
        INPUT | STDOUT | STDERR => MAX_DATA,
        _ => return Err(FrameError::Kind(kind)),
    };
    if len > limit { Err(FrameError::Oversized { len, limit }) } else { Ok(()) }
}

pub(crate) fn to_postcard(value: &impl Serialize) -> Bytes {
    postcard::to_stdvec(value).expect("protocol types have known lengths").into()
}

fn from_postcard<'a, T: Deserialize<'a>>(payload: &'a [u8]) -> Result<T, FrameError> {
    postcard::from_bytes(payload).map_err(|_| FrameError::Malformed)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(bytes: &[u8]) -> Result<Option<Frame>, FrameError> {
        Frame::decode(&mut bytes.into())
    }

    #[test]
    fn a_frame_decodes_only_once_it_is_whole() {
        let frame = Frame::Output(Stream::Stderr, Bytes::from_static(b"hello"));
        let (header, payload) = frame.clone().encode().unwrap();
        let wire = [&header[..], &payload].concat();
        for cut in 0..wire.len() {
            assert_eq!(decode(&wire[..cut]), Ok(None));
        }
        assert_eq!(decode(&wire), Ok(Some(frame)));
    }

    #[test]
    fn a_bad_header_fails_before_its_payload_arrives() {
        assert_eq!(decode(&[9, 1, 0, 0]), Err(FrameError::Kind(9)));
        assert_eq!(decode(&[INPUT, 0, 0, 5]), Err(FrameError::Oversized { len: 5 << 16, limit: MAX_DATA }));
    }

    #[test]
    fn another_version_is_named() {
        assert_eq!(decode(&[OPEN, 2, 0, 0, 7, 0]), Err(FrameError::Version(7)));
    }

    #[test]
    fn the_close_frame_keeps_its_bytes() {
        let close = Close::new(CloseReason::ProtocolError, Side::Host).because("x");
        let (header, payload) = Frame::Close(close).encode().unwrap();
        assert_eq!([&header[..], &payload].concat(), [CLOSE, 4, 0, 0, 8, 2, 1, b'x']);
    }
}
