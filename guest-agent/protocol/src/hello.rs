//! The `Open` frame of the control link, by which the agent announces itself.

use crate::control::ProcessReport;
use crate::frame::{Frame, FrameError, to_postcard};
use crate::version::Protocol;

#[derive(Debug, Clone, PartialEq)]
pub struct Hello {
    /// After a restore, the processes that came along.
    pub processes: Vec<ProcessReport>,
    /// An agent of version 1 sends none, and a keeper of version 1 stops reading before it.
    pub protocol: Protocol,
}

impl Hello {
    pub fn frame(&self) -> Frame {
        Frame::Open(to_postcard(&(&self.processes, &self.protocol)))
    }

    pub fn parse(frame: Frame) -> Result<Self, FrameError> {
        let Frame::Open(body) = frame else { return Err(FrameError::Unexpected) };
        let (processes, rest) = postcard::take_from_bytes(&body).map_err(|_| FrameError::Malformed)?;
        let protocol = match rest {
            [] => Protocol::default(),
            offer => postcard::from_bytes(offer).map_err(|_| FrameError::Malformed)?,
        };
        Ok(Self { processes, protocol })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_that_makes_no_offer_speaks_version_one() {
        let hello = Hello::parse(Frame::Open(vec![0].into())).unwrap();
        assert_eq!(hello, Hello { processes: Vec::new(), protocol: Protocol::default() });
    }

    #[test]
    fn a_keeper_of_version_one_can_read_an_offer() {
        let hello = Hello { processes: Vec::new(), protocol: Protocol::current() };
        assert_eq!(hello.frame().into_open::<Vec<ProcessReport>>(), Ok(Vec::new()));
        assert_eq!(Hello::parse(hello.frame()), Ok(hello));
    }
}
