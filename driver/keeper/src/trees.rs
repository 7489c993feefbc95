//! Acts on a process together with all that it has started.

use std::time::Duration;

use berth_model::ledger::{Fate, Route};
use berth_model::{Code, ProcessId, Refusal};
use berth_protocol::{Answer, Question, TaskReport};
use tokio::sync::Mutex;
use tokio::time::timeout;
use tracing::debug;

use crate::agent::{Agent, no_answer, out_of_turn};
use crate::rules::{Generation, Need};
use crate::shared::Shared;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// What the clients of a process that is replaced get to read its end.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Trees {
    shared: Shared,
    agent: Agent,
    /// Otherwise one could free an id that has been taken again since another did.
    retiring: Mutex<()>,
}

impl Trees {
    pub fn new(shared: Shared, agent: Agent) -> Self {
        Self { shared, agent, retiring: Mutex::new(()) }
    }

    pub async fn tasks(&self) -> Result<Vec<TaskReport>, Refusal> {
        self.shared.admit(Need::Awake).await?;
        match self.agent.ask_within(ANSWER_TIMEOUT, Question::Tasks).await? {
            Answer::Tasks(tasks) => Ok(tasks),
            _ => Err(out_of_turn()),
        }
    }

    /// Nothing is left of a process of an earlier generation.
    pub async fn signal(&self, id: &ProcessId, signal: u8) -> Result<(), Refusal> {
        self.shared.admit(Need::Working).await?;
        if self.shared.read(|rules| rules.ledger().route(id))? == Route::Guest {
            self.agent.ask_within(ANSWER_TIMEOUT, Question::SignalTree(id.clone(), signal)).await?;
        }
        Ok(())
    }

    /// Kills all of a process, and frees its id.
    pub async fn retire(&self, id: &ProcessId) -> Result<(), Refusal> {
        if id.is_main() || id.is_internal() {
            return Err(Refusal::new(
                Code::InvalidArgument,
                format!("the process id {id} is reserved; choose another"),
            ));
        }
        let _one_at_a_time = self.retiring.lock().await;
        match self.signal(id, libc::SIGKILL as u8).await {
            Ok(()) => timeout(ANSWER_TIMEOUT, self.ended(id)).await.map_err(|_| no_answer())?,
            Err(_) if self.shared.read(|rules| rules.ledger().get(id).is_none()) => return Ok(()),
            Err(refusal) => return Err(refusal),
        }
        let drained = self.shared.until(|rules| (!rules.has_channel_to(id)).then_some(()));
        if timeout(DRAIN_TIMEOUT, drained).await.is_err() {
            debug!(%id, "a client had not read the end of a process that is replaced");
        }
        self.agent.forget(id).await?;
        self.shared.update(|rules| rules.retire(id));
        Ok(())
    }

    async fn ended(&self, id: &ProcessId) {
        let runs = |rules: &Generation| rules.ledger().get(id).is_some_and(|record| record.fate == Fate::Running);
        self.shared.until(|rules| (!runs(rules) && !rules.is_recording(id)).then_some(())).await;
    }
}
