//! How the tasks share the rules: each change is stored at once, and wakes whoever waits for one.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use berth_model::{Close, Refusal, Side};
use berth_protocol::Frame;
use berth_runtime::splice::Passing;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::error;

use crate::journal::Journal;
use crate::rules::{ChannelId, Generation, Need, NewChannel, Outcome, Presence};

#[derive(Debug)]
struct Inner {
    rules: Mutex<Generation>,
    journal: Mutex<Journal>,
    changed: Notify,
    /// Apart from `changed`, because every channel waits for it.
    finished: Notify,
}

#[derive(Debug, Clone)]
pub struct Shared(Arc<Inner>);

impl Shared {
    pub fn new(rules: Generation, journal: Journal) -> Self {
        let inner = Inner {
            rules: Mutex::new(rules),
            journal: Mutex::new(journal),
            changed: Notify::new(),
            finished: Notify::new(),
        };
        let shared = Self(Arc::new(inner));
        shared.update(|_| {});
        shared
    }

    pub fn read<T>(&self, look: impl FnOnce(&Generation) -> T) -> T {
        look(&self.0.rules.lock())
    }

    /// Tells the rules something.
    pub fn update<T>(&self, change: impl FnOnce(&mut Generation) -> T) -> T {
        let mut rules = self.0.rules.lock();
        let result = change(&mut rules);
        let mut journal = self.0.journal.lock();
        for effect in rules.take_effects() {
            journal.apply(effect, rules.ledger());
        }
        journal.catch_up(rules.ledger());
        self.0.changed.notify_waiters();
        result
    }

    pub fn journal<T>(&self, work: impl FnOnce(&mut Journal) -> T) -> T {
        work(&mut self.0.journal.lock())
    }

    /// Asks the rules after each change, until they have an answer.
    pub async fn until<T>(&self, mut poll: impl FnMut(&mut Generation) -> Option<T>) -> T {
        loop {
            let changed = self.0.changed.notified();
            if let Some(answer) = poll(&mut self.0.rules.lock()) {
                return answer;
            }
            changed.await;
        }
    }

    /// Waits out the boot.
    pub async fn admit(&self, need: Need) -> Result<(), Refusal> {
        self.until(|rules| rules.admit(need)).await
    }

    /// Returns after `limit`. The time starts over after each wait for room on the host's disk.
    pub async fn time_limit(&self, limit: Duration) {
        let until_held = |held| self.until(move |rules| (rules.is_held() == held).then_some(()));
        while tokio::time::timeout(limit, until_held(true)).await.is_ok() {
            until_held(false).await;
        }
    }

    pub fn end(&self, outcome: Outcome) {
        self.update(|rules| rules.end(outcome));
    }

    /// The machine is gone.
    pub fn finish(&self) {
        if let Some(Outcome::Crashed { code, why }) = self.read(|rules| rules.outcome().cloned()) {
            error!(%code, why, "the sandbox has crashed");
        }
        self.update(Generation::finish);
        self.0.finished.notify_waiters();
    }

    /// Waits for [`Shared::finish`], and returns what the open channels were closed with.
    pub async fn finished(&self) -> Close {
        loop {
            let finished = self.0.finished.notified();
            if let Some(close) =
                self.read(|rules| rules.outcome().filter(|_| rules.state().has_ended()).map(Outcome::close))
            {
                return close;
            }
            finished.await;
        }
    }

    /// Like the counting of data, it wakes nobody.
    pub fn note_use(&self) {
        self.0.rules.lock().note_use();
    }

    pub fn arrive(&self, client: Presence) -> Present<'_> {
        self.update(|rules| rules.arrive(client));
        Present { shared: self, client }
    }

    pub fn open_channel(&self, new: NewChannel) -> Result<OpenChannel, Refusal> {
        let id = self.update(|rules| rules.open_channel(new, SystemTime::now()))?;
        Ok(OpenChannel { shared: self.clone(), id })
    }

    /// Records a channel that ends before it has begun.
    pub fn reject_channel(&self, new: NewChannel, close: Close) {
        self.update(|rules| rules.reject_channel(new, close, SystemTime::now()));
    }
}

/// The client leaves when this is dropped.
pub struct Present<'a> {
    shared: &'a Shared,
    client: Presence,
}

impl Drop for Present<'_> {
    fn drop(&mut self) {
        self.shared.update(|rules| rules.leave(self.client));
    }
}

/// A channel in the table, held by the task that serves it. None stays there after its task has gone.
#[derive(Debug)]
pub struct OpenChannel {
    shared: Shared,
    pub id: ChannelId,
}

impl OpenChannel {
    /// See [`Generation::note_frame`].
    pub fn note(&self, from: Side, frame: &Frame) -> Result<Option<Close>, Close> {
        match frame {
            // Data is only counted, so it need not wake anyone.
            Frame::Input(_) | Frame::Output(..) => self.shared.0.rules.lock().note_frame(self.id, from, frame),
            _ => self.shared.update(|rules| rules.note_frame(self.id, from, frame)),
        }
    }

    /// As [`OpenChannel::note`], with the data that nobody sees.
    pub fn note_passing(&self, from: Side, passing: &Passing) -> Result<Option<Close>, Close> {
        let close = self.note(from, &passing.frame)?;
        if let Some(tail) = &passing.tail {
            self.shared.0.rules.lock().count_bytes(self.id, from, tail.len());
        }
        Ok(close)
    }

    /// Returns the reason that stands, which is the first.
    pub fn close(&self, close: Close) -> Close {
        self.shared.update(|rules| rules.close_channel(self.id, close))
    }

    pub fn refuse(&self, refusal: &Refusal) {
        self.shared.update(|rules| rules.refuse_channel(self.id, refusal));
    }
}

impl Drop for OpenChannel {
    fn drop(&mut self) {
        self.shared.update(|rules| rules.release_channel(self.id));
    }
}
