//! Starts the processes of named SSH sessions for the agent, so that they are in the ledger like any other.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use berth_model::ledger::{IdKind, Route};
use berth_model::{Code, OnDisconnect, ProcessId, Refusal, Result, View};
use berth_protocol::{Frame, Message, Order, Session, SessionStart};
use berth_runtime::fd::Fd;
use berth_runtime::link::Link;
use tokio::sync::Semaphore;

use crate::agent::Agent;
use crate::exec::Execs;
use crate::machine::Machine;
use crate::rules::{ExecRequest, Need, Start};

/// Each takes a channel, and a guest must not crowd out its clients.
const MAX_STARTING: usize = 64;

pub struct Sessions<M> {
    execs: Arc<Execs<M>>,
    agent: Agent,
    places: Arc<Semaphore>,
}

impl<M: Machine> Sessions<M> {
    pub fn new(execs: Arc<Execs<M>>, agent: Agent) -> Arc<Self> {
        Arc::new(Self { execs, agent, places: Arc::new(Semaphore::new(MAX_STARTING)) })
    }

    /// The agent gets the result later.
    pub async fn request(self: &Arc<Self>, ticket: u32, session: Session) {
        let Ok(place) = self.places.clone().try_acquire_owned() else {
            let result = Err(Refusal::new(Code::LimitReached, "too many sessions are starting at once; try again"));
            return self.agent.order(Order::SessionStarted { ticket, result }).await;
        };
        let sessions = self.clone();
        tokio::spawn(async move {
            let result = sessions.start(session).await.map_err(Refusal::from);
            sessions.agent.order(Order::SessionStarted { ticket, result }).await;
            drop(place);
        });
    }

    async fn start(&self, Session { id, spec, renewable }: Session) -> Result<SessionStart> {
        let shared = &self.execs.guest.shared;
        if id.is_main() || id.is_internal() {
            return Err(Refusal::new(Code::InvalidArgument, format!("the id {id} is reserved; choose another")).into());
        }
        shared.admit(Need::Working).await?;
        let is_earlier = || shared.read(|rules| rules.ledger().route(&id)) == Ok(Route::History);
        let start = if is_earlier() { SessionStart::ReplacesEarlier } else { SessionStart::Ready };
        if renewable {
            self.free_id(&id).await?;
        }
        if is_earlier() {
            let why = format!("{id} ran before the sandbox last started; `berth attach` has its output and status");
            return Err(Refusal::new(Code::ProcessEnded, why).into());
        }
        let id_kind = if renewable { IdKind::Renewable } else { IdKind::Chosen };
        let request = ExecRequest {
            id,
            start: Some(Start { spec, id_kind, on_disconnect: OnDisconnect::Keep }),
            view: View::Nothing,
        };
        self.start_detached(request).await.map(|()| start)
    }

    async fn free_id(&self, id: &ProcessId) -> Result {
        let shared = &self.execs.guest.shared;
        if shared.read(|rules| rules.ledger().get(id).is_some_and(|record| record.can_be_renewed())) {
            self.agent.forget(id).await?;
            shared.update(|rules| rules.renew_session(id));
        }
        Ok(())
    }

    /// Plays the client of an `exec -d`.
    async fn start_detached(&self, request: ExecRequest) -> Result {
        let (near, far) = UnixStream::pair()?;
        let mut answer = Link::new(Fd::new(near)?);
        self.execs.serve(&mut Link::new(Fd::new(far)?), request).await?;
        match answer.next().await {
            Ok(Frame::Message(Message::Attached(_))) => Ok(()),
            Ok(Frame::Message(Message::Refused(refusal))) => Err(refusal.into()),
            _ => Err(Refusal::new(Code::Disconnected, "the session's start got no answer; connect again").into()),
        }
    }
}
