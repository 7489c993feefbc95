//! Watches the tasks that must never end.

use std::collections::HashMap;
use std::fmt::Display;

use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the {task} task {how}")]
pub struct TaskDeath {
    pub task: String,
    pub how: String,
}

#[derive(Debug, Default)]
pub struct Supervisor {
    first_death: watch::Sender<Option<TaskDeath>>,
    saboteurs: Mutex<HashMap<String, oneshot::Sender<bool>>>,
}

impl Supervisor {
    /// Runs `task`. Whatever it returns explains why it ended.
    pub fn watch(&self, name: impl Into<String>, task: impl Future<Output = impl Display> + Send + 'static) {
        self.watch_unless_done(name, async move { Err(task.await) });
    }

    /// As [`Supervisor::watch`], for a task that may also finish.
    pub fn watch_unless_done(
        &self,
        name: impl Into<String>,
        task: impl Future<Output = Result<(), impl Display>> + Send + 'static,
    ) {
        let (name, first_death) = (name.into(), self.first_death.clone());
        let (saboteur, sabotaged) = oneshot::channel();
        self.saboteurs.lock().insert(name.clone(), saboteur);
        let running = tokio::spawn(async move {
            tokio::select! {
                result = task => result.map_err(|why| why.to_string()),
                Ok(panic) = sabotaged => if panic { panic!("sabotaged") } else { Err("sabotaged".into()) },
            }
        });
        tokio::spawn(async move {
            let how = match running.await {
                Ok(Ok(())) => return,
                Ok(Err(why)) => format!("ended: {why}"),
                Err(_) => "panicked".into(),
            };
            first_death.send_modify(|first| _ = first.get_or_insert(TaskDeath { task: name, how }));
        });
    }

    /// Completes when the first watched task has ended or panicked.
    pub async fn death(&self) -> TaskDeath {
        let mut deaths = self.first_death.subscribe();
        loop {
            if let Some(death) = deaths.borrow_and_update().clone() {
                return death;
            }
            let _ = deaths.changed().await;
        }
    }

    /// Makes a task end or panic, so that tests can see the death noticed. Release builds do nothing.
    pub fn sabotage(&self, name: &str, panic: bool) -> bool {
        cfg!(debug_assertions) && self.saboteurs.lock().remove(name).is_some_and(|task| task.send(panic).is_ok())
    }
}
