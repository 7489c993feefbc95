//! Questions and orders for the agent, on the control link.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use berth_model::{Capability, Code, ProcessId, Protocol, Refusal};
use berth_protocol::{Answer, MAX_DETAIL, Message, Order, Question, clip};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tracing::debug;

/// Messages that may wait for a guest that does not read. Past that, it is not listened to either.
const BACKLOG: usize = 1024;

#[derive(Debug, Default)]
struct Questions {
    asked: u32,
    waiting: HashMap<u32, oneshot::Sender<Result<Answer, Refusal>>>,
}

#[derive(Debug, Clone)]
pub struct Agent {
    outbox: mpsc::Sender<Message>,
    questions: Arc<Mutex<Questions>>,
    agreed: Arc<OnceLock<Protocol>>,
}

fn link_ended() -> Refusal {
    Refusal::new(Code::Disconnected, "the link to the guest has ended")
}

pub fn out_of_turn() -> Refusal {
    Refusal::new(Code::ProtocolError, "the guest answered out of turn")
}

pub fn no_answer() -> Refusal {
    Refusal::new(Code::GuestUnresponsive, "the guest does not answer; `berth inspect` shows its state")
}

impl Agent {
    /// Also returns the messages that are to be written to the link.
    pub fn new() -> (Self, mpsc::Receiver<Message>) {
        let (outbox, queue) = mpsc::channel(BACKLOG);
        (Self { outbox, questions: Arc::default(), agreed: Arc::default() }, queue)
    }

    /// An agent of version 1 is not told.
    pub async fn agree(&self, protocol: Protocol) {
        if *self.agreed.get_or_init(|| protocol.clone()) != Protocol::default() {
            self.order(Order::Agree(protocol)).await;
        }
    }

    pub fn has(&self, capability: Capability) -> bool {
        self.agreed.get().is_some_and(|protocol| protocol.has(capability))
    }

    pub async fn ask(&self, question: Question) -> Result<Answer, Refusal> {
        let (waiter, answer) = oneshot::channel();
        let number = {
            let mut questions = self.questions.lock();
            questions.waiting.retain(|_, waiter| !waiter.is_closed());
            let number = questions.asked;
            questions.asked = number.wrapping_add(1);
            questions.waiting.insert(number, waiter);
            number
        };
        // If the link has ended, so will the sandbox, and that is the reason to give.
        self.send(Message::Ask(number, Box::new(question))).await;
        answer.await.map_err(|_| link_ended())?
    }

    pub async fn ask_within(&self, timeout: Duration, question: Question) -> Result<Answer, Refusal> {
        match tokio::time::timeout(timeout, self.ask(question)).await {
            Ok(answer) => answer,
            Err(_) => Err(no_answer()),
        }
    }

    pub async fn order(&self, order: Order) {
        self.send(Message::Order(order)).await;
    }

    /// Returns once the agent has forgotten a process that has ended, so that no new start can overtake the order.
    pub async fn forget(&self, id: &ProcessId) -> Result<(), Refusal> {
        self.order(Order::Forget(id.clone())).await;
        self.ask(Question::Time).await.map(drop)
    }

    async fn send(&self, message: Message) {
        if self.outbox.send(message).await.is_err() {
            debug!("dropped a message, because the link to the guest has ended");
        }
    }

    /// Passes the agent's answer to whoever asked.
    pub fn answered(&self, number: u32, answer: Result<Answer, Refusal>) {
        let answer = answer.map_err(|refusal| Refusal::new(refusal.code(), clip(&refusal.to_string(), MAX_DETAIL)));
        let waiter = self.questions.lock().waiting.remove(&number);
        if waiter.is_none_or(|waiter| waiter.send(answer).is_err()) {
            debug!(number, "nobody was waiting for the agent's answer any more");
        }
    }
}
