//! Opens channels to the guest, and tells why one has broken.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use berth_model::{Close, CloseReason, Code, Refusal, Side};
use berth_protocol::{Frame, Message, Request};
use berth_runtime::fd::Fd;
use berth_runtime::link::Link;
use berth_runtime::relay::unless_hung_up;
use berth_store::output::StoredFrames;
use tracing::debug;

use crate::machine::Machine;
use crate::rules::{Generation, Need};
use crate::shared::Shared;

/// How long a guest may take to answer a new channel.
const OPEN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Opened {
    pub link: Link,
    pub first: Frame,
    /// Output from the host, which comes between the first frame and the link's.
    pub backfill: StoredFrames,
}

#[derive(Debug)]
pub enum OpenError {
    NotSent(Refusal),
    /// The agent may or may not have had the request.
    Lost(Close),
}

pub struct Guest<M> {
    pub shared: Shared,
    pub machine: Arc<M>,
}

impl<M> Clone for Guest<M> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), machine: self.machine.clone() }
    }
}

impl<M: Machine> Guest<M> {
    pub async fn open(&self, request: &Request) -> Result<Opened, OpenError> {
        self.shared.admit(Need::Booted).await.map_err(OpenError::NotSent)?;
        let mut link = self.machine.open(request).await.map_err(|error| {
            OpenError::NotSent(Refusal::new(Code::SystemError, format!("cannot reach the guest: {error}")))
        })?;
        match link.next().await {
            Ok(first) => {
                if let Frame::Message(Message::Refused(refusal)) = &first {
                    debug!(code = %refusal.code(), "the guest refused a channel");
                }
                Ok(Opened { link, first, backfill: StoredFrames::default() })
            }
            Err(error) => Err(OpenError::Lost(self.explain(error.blame(Side::Guest)).await)),
        }
    }

    /// A guest's connection also ends when its machine does, and then that is the true reason.
    pub async fn explain(&self, close: Close) -> Close {
        let vanished = matches!(close.reason, CloseReason::Disconnected | CloseReason::ProtocolError);
        if close.by != Side::Guest || !vanished {
            return close;
        }
        tokio::select! {
            biased;
            ended = self.shared.finished() => ended,
            Ok(_) = self.machine.counters() => close,
        }
    }
}

/// Awaits the guest's answer. It fails if the client leaves first, or if that takes too long.
pub async fn in_time<T>(shared: &Shared, client: &Fd, opening: impl Future<Output = T>) -> Result<T, Close> {
    let answer = answered(shared, unless_hung_up(client, opening)).await?;
    answer.ok_or_else(|| Close::new(CloseReason::Disconnected, Side::Client))
}

/// The same, with no client that could leave.
pub async fn answered<T>(shared: &Shared, opening: impl Future<Output = T>) -> Result<T, Close> {
    let mut answer = pin!(opening);
    loop {
        match tokio::time::timeout(OPEN_TIMEOUT, &mut answer).await {
            Ok(answer) => return Ok(answer),
            Err(_) if shared.read(Generation::is_excused) => {}
            Err(_) => return Err(Close::new(CloseReason::Unanswered, Side::Guest)),
        }
    }
}
