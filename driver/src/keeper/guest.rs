//! The control link to the agent, and the heartbeat on it. Nothing that the agent says is trusted.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant, SystemTime};

use berth_protocol::channel::{MAX_DETAIL, clip};
use berth_protocol::control::{Answer, Notice, Order, Question};
use berth_protocol::frame::{Frame, FrameError};
use berth_protocol::message::Message;
use berth_runtime::link::{FrameReader, Link, LinkError};
use berth_runtime::outbox::write_all;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::{Ending, Keeper, egress};
use crate::{Refusal, Side, State};

const HEARTBEAT: Duration = Duration::from_secs(5);
/// How long a guest may take over a heartbeat, and over the probe behind `ps` and `inspect`.
const HEARTBEAT_PATIENCE: Duration = Duration::from_secs(3);
pub const PROBE_PATIENCE: Duration = Duration::from_secs(1);
const CLOCK_TOLERANCE: Duration = Duration::from_millis(100);
/// Messages that may wait for a guest that does not read. Past that, it is not listened to either.
const BACKLOG: usize = 1024;

type Waiters = Mutex<HashMap<u32, oneshot::Sender<Result<Answer, String>>>>;

#[derive(Clone)]
pub struct Guest {
    outbox: mpsc::Sender<Message>,
    waiters: Arc<Waiters>,
    asked: Arc<AtomicU32>,
}

impl Guest {
    pub fn new(keeper: &Arc<Keeper>, link: Link) -> Self {
        let (outbox, queue) = mpsc::channel(BACKLOG);
        let guest = Self { outbox, waiters: Arc::default(), asked: Arc::default() };
        let (listener, shared) = (guest.clone(), keeper.clone());
        keeper.supervisor.watch("control", async move {
            let error = tokio::select! {
                error = listener.listen(&shared, link.reader) => error,
                error = write_all(link.writer, queue) => error,
            };
            // If the machine has died, that is the reason to give, and it comes first.
            tokio::time::sleep(Duration::from_secs(1)).await;
            error.blame(Side::Guest)
        });
        guest
    }

    pub async fn ask(&self, question: Question) -> Result<Answer, Refusal> {
        let (number, (waiter, answer)) = (self.asked.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        self.waiters.lock().retain(|_, waiter| !waiter.is_closed());
        self.waiters.lock().insert(number, waiter);
        let _ = self.outbox.send(Message::Ask(number, Box::new(question))).await;
        answer.await.map_err(Refusal::other)?.map_err(|why| Refusal::other(clip(&why, MAX_DETAIL)))
    }

    pub async fn order(&self, order: Order) {
        let _ = self.outbox.send(Message::Order(order)).await;
    }

    async fn listen(&self, keeper: &Arc<Keeper>, mut reader: FrameReader) -> LinkError {
        loop {
            match reader.next().await {
                Ok(Frame::Message(Message::Answer(number, answer))) => {
                    _ = self.waiters.lock().remove(&number).map(|waiter| waiter.send(answer))
                }
                Ok(Frame::Message(Message::Notice(notice))) => self.note(keeper, notice).await,
                Ok(_) => return FrameError::Unexpected.into(),
                Err(error) => return error,
            }
        }
    }

    async fn note(&self, keeper: &Arc<Keeper>, notice: Notice) {
        match notice {
            Notice::Process(report) => {
                keeper.processes.update(keeper, &report);
                while let Some(id) = keeper.processes.evict() {
                    self.order(Order::Forget(id)).await;
                }
            }
            Notice::Dial { dial, to } => egress::dial(keeper, self, dial, to).await,
            Notice::Resolve { query, request, datagram } => {
                egress::resolve(keeper, self, query, request, datagram).await
            }
            Notice::SshOpened { parent, inner, target } => keeper.channels.open_inner(keeper, parent, inner, &target),
            Notice::SshClosed { parent, inner, bytes_in, bytes_out, close } => {
                keeper.channels.close_inner(keeper, parent, inner, (bytes_in, bytes_out), close)
            }
            Notice::Failing(why) => keeper.end(Ending::crash(format_args!("in the agent, {why}"))),
        }
    }
}

/// Asks the guest for its time, and sets the state by whether it answers within `patience`. With `linger` it waits
/// for a late answer too. A missed one closes nothing.
pub async fn probe(keeper: &Keeper, patience: Duration, linger: bool) {
    let Some(booted) = keeper.booted.get().filter(|_| matches!(keeper.state(), State::Running | State::Unresponsive))
    else {
        return;
    };
    let (asked, mut answer) = (Instant::now(), std::pin::pin!(booted.guest.ask(Question::Time)));
    let answer = match tokio::time::timeout(patience, &mut answer).await {
        Ok(answer) => answer,
        Err(_) => {
            // A guest that stands still for its snapshot is not at fault.
            if keeper.state() == State::Running && keeper.transition.try_lock().is_ok() {
                keeper.set_state(State::Unresponsive, Some("the guest missed a heartbeat".into()));
            }
            if !linger {
                return;
            }
            answer.await
        }
    };
    if keeper.state() == State::Unresponsive {
        keeper.set_state(State::Running, None);
    }
    // Only the heartbeat steps the clock, because two steps for one error would overshoot.
    if let (Ok(Answer::Time(theirs)), Ok(now), true) = (answer, SystemTime::UNIX_EPOCH.elapsed(), linger) {
        let ours = now.saturating_sub(asked.elapsed() / 2);
        if ours.abs_diff(theirs) > asked.elapsed() + CLOCK_TOLERANCE {
            booted
                .guest
                .order(Order::StepClock { micros: (ours.as_micros() as i64).saturating_sub(theirs.as_micros() as i64) })
                .await;
        }
    }
}

pub async fn heartbeat(keeper: Arc<Keeper>) -> &'static str {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        probe(&keeper, HEARTBEAT_PATIENCE, true).await;
    }
}
