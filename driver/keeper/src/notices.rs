//! Serves the control link: takes in what the agent says, none of which is trusted, and sends it the rules' orders.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use berth_model::{Close, Code, Refusal, Side, Transport};
use berth_protocol::{Frame, FrameError, Listening, MAX_DETAIL, MAX_LISTENING, Message, Notice, clip};
use berth_runtime::link::{FrameReader, Link, LinkError};
use berth_runtime::outbox::write_all;
use tokio::sync::{mpsc, watch};
use tracing::warn;

use crate::agent::Agent;
use crate::egress::Egress;
use crate::machine::Machine;
use crate::rules::{ChannelId, Generation, Outcome};
use crate::sessions::Sessions;
use crate::shared::Shared;

/// A kernel that panics closes the link first. This is how long it has to say so, which is the better reason.
const DEATH_TIMEOUT: Duration = Duration::from_secs(1);
/// More would let a guest push the keeper's own lines out of the log.
const MAX_WARNINGS: u32 = 256;

pub struct ControlLink<M> {
    shared: Shared,
    agent: Agent,
    egress: Egress<M>,
    sessions: Arc<Sessions<M>>,
    listening: watch::Sender<Vec<Listening>>,
    warnings: u32,
}

impl<M: Machine> ControlLink<M> {
    pub fn new(shared: Shared, agent: Agent, egress: Egress<M>, sessions: Arc<Sessions<M>>) -> Self {
        Self { shared, agent, egress, sessions, listening: watch::Sender::default(), warnings: 0 }
    }

    /// What the guest says that it listens on. Only in a pod does anything come of that.
    pub fn listening(&self) -> watch::Receiver<Vec<Listening>> {
        self.listening.subscribe()
    }

    /// Returns only if the link breaks, and tells why.
    pub async fn serve(mut self, link: Link, outbox: mpsc::Receiver<Message>) -> Close {
        let orders = send_orders(self.shared.clone(), self.agent.clone());
        let error = tokio::select! {
            error = self.listen(link.reader) => error,
            error = write_all(link.writer, outbox) => error,
            never = orders => match never {},
        };
        warn!(%error, "the control link has broken");
        tokio::time::sleep(DEATH_TIMEOUT).await;
        error.blame(Side::Guest)
    }

    async fn listen(&mut self, mut reader: FrameReader) -> LinkError {
        loop {
            match reader.next().await {
                Ok(Frame::Message(Message::Answer(number, answer))) => {
                    self.agent.answered(number, answer.map_err(|why| Refusal::new(Code::GuestFailed, why)));
                }
                Ok(Frame::Message(Message::Declined(number, refusal))) => self.agent.answered(number, Err(refusal)),
                Ok(Frame::Message(Message::Notice(notice))) => self.take_notice(notice).await,
                Ok(_) => return FrameError::Unexpected.into(),
                Err(error) => return error,
            }
        }
    }

    async fn take_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Process(report) => self.shared.update(|rules| rules.process_reported(&report)),
            Notice::Dial { dial, to } => self.egress.dial(dial, to, Transport::Tcp).await,
            Notice::DialUdp { dial, to } => self.egress.dial(dial, to, Transport::Udp).await,
            Notice::Resolve { query, request, datagram } => self.egress.resolve(query, request, datagram).await,
            Notice::SshOpened { parent, inner, target } => {
                self.shared
                    .update(|rules| rules.ssh_channel_opened(ChannelId(parent), inner, &target, SystemTime::now()));
            }
            Notice::SshClosed { parent, inner, bytes_in, bytes_out, close } => {
                self.shared
                    .update(|rules| rules.ssh_channel_closed(ChannelId(parent), inner, bytes_in, bytes_out, close));
            }
            Notice::Failing(why) => {
                self.shared.end(Outcome::crashed(Code::GuestFailed, format!("in the agent, {why}")))
            }
            Notice::Warning(text) if self.warnings < MAX_WARNINGS => {
                self.warnings += 1;
                warn!(text = clip(&text, MAX_DETAIL), last = self.warnings == MAX_WARNINGS, "the agent warns");
            }
            Notice::Warning(_) => {}
            Notice::Listening(mut sockets) => {
                sockets.truncate(MAX_LISTENING);
                self.listening.send_replace(sockets);
            }
            Notice::OutOfMemory { process, kills } => self.shared.update(|rules| rules.out_of_memory(process, kills)),
            Notice::StartSession { ticket, session } => self.sessions.request(ticket, *session).await,
        }
    }
}

async fn send_orders(shared: Shared, agent: Agent) -> Infallible {
    loop {
        agent.order(shared.until(Generation::next_order).await).await;
    }
}
