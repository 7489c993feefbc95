//! The watches that clients poll. They end with the server, as its streams do.

use std::collections::HashMap;
use std::sync::Arc;

use berth_client::{Client, FileStream, Files, Sandbox, random};
use serde_json::Value;
use tokio::sync::Mutex;

use crate::error::{Answer, Failure, Kind};

const MOST_FOR_A_SANDBOX: usize = 128;

pub struct Watch {
    pub changes: FileStream,
    pub folder: String,
    /// Set if each event is to have its entry.
    pub files: Option<Files>,
    /// How often it has been asked to catch up, and has not yet. A poll that ends early leaves one.
    pub unanswered: usize,
    /// What a poll has read and not answered with.
    pub events: Vec<Value>,
    /// What ended the last poll, after the events that it answered with.
    pub failure: Option<Failure>,
}

struct Watcher {
    sandbox: Sandbox,
    watch: Arc<Mutex<Watch>>,
}

#[derive(Default)]
pub struct Watchers(parking_lot::Mutex<HashMap<String, Watcher>>);

fn is_current(client: &Client, sandbox: &Sandbox) -> bool {
    client.open(sandbox.name()).is_ok_and(|now| now.id() == sandbox.id() && now.generation() == sandbox.generation())
}

impl Watchers {
    /// Returns its id.
    pub fn add(&self, client: &Client, sandbox: &Sandbox, watch: Watch) -> Answer<String> {
        let mut all = self.0.lock();
        all.retain(|_, watcher| is_current(client, &watcher.sandbox));
        if all.values().filter(|watcher| watcher.sandbox.id() == sandbox.id()).count() >= MOST_FOR_A_SANDBOX {
            return Err(
                Kind::Exhausted.because(format!("a sandbox has at most {MOST_FOR_A_SANDBOX} watchers; stop one"))
            );
        }
        let id = random::hex::<12>();
        all.insert(id.clone(), Watcher { sandbox: sandbox.clone(), watch: Arc::new(Mutex::new(watch)) });
        Ok(id)
    }

    pub fn get(&self, sandbox: &Sandbox, id: &str) -> Answer<Arc<Mutex<Watch>>> {
        match self.0.lock().get(id) {
            Some(watcher) if watcher.sandbox.id() == sandbox.id() => Ok(watcher.watch.clone()),
            _ => Err(Kind::NotFound.because(format!(
                "watcher {id:?} was stopped, or ended with a pause or a restart of the server; start another"
            ))),
        }
    }

    pub fn remove(&self, sandbox: &Sandbox, id: &str) -> Answer<()> {
        self.get(sandbox, id)?;
        self.0.lock().remove(id);
        Ok(())
    }
}
