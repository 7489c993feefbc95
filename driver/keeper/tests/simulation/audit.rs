//! What the keeper has stored, as someone who reads its home would see it, and what must hold of that.

use std::collections::{BTreeMap, BTreeSet};

use berth_keeper::rules::Effect;
use berth_model::State;
use berth_model::ledger::{Fate, Ledger, Record};

use crate::guest::Guest;
use crate::script::{Checked, check, job_of};

#[derive(Default)]
pub struct Audit {
    /// The ledger's file, by job.
    pub stored: BTreeMap<usize, Record>,
    /// The jobs whose end has been stored since they were started or restored.
    pub ended: BTreeSet<usize>,
    pub state: Option<State>,
    pub open_channels: BTreeSet<String>,
    /// The races that have happened.
    pub seen: BTreeSet<&'static str>,
}

impl Audit {
    pub fn store_all(&mut self, ledger: &Ledger) {
        self.stored = ledger.records().into_iter().map(|record| (job_of(&record.id), record.clone())).collect();
    }

    pub fn apply(&mut self, effect: Effect, ledger: &Ledger, guest: &Guest) -> Checked {
        match effect {
            Effect::OutOfMemory { .. } => Ok(()),
            Effect::StateChanged { state, .. } => self.change_state(state, guest),
            Effect::ChannelOpened(channel) => check(self.open_channels.insert(channel.id), "a channel opened twice"),
            Effect::ChannelClosed(channel) => {
                check(channel.reason.is_some(), "a channel closed without a reason")?;
                check(self.open_channels.remove(&channel.id), "a channel closed twice")
            }
            Effect::ProcessEnded(record) => self.end_process(record, guest),
            Effect::OutputObsolete(_) => Ok(()),
            Effect::LedgerShrank => {
                self.store_all(ledger);
                Ok(())
            }
        }
    }

    fn change_state(&mut self, state: State, guest: &Guest) -> Checked {
        use State::{Crashed, Paused, Running, Starting, Stopped, Stopping, Unresponsive};
        let before = self.state.replace(state);
        match (before, state) {
            (Some(Paused), Stopping) => self.seen.insert("a stop while paused"),
            (Some(Unresponsive), Stopping) => self.seen.insert("a stop while unresponsive"),
            _ => false,
        };
        let allowed = match (before, state) {
            (None, Starting) | (Some(Starting | Unresponsive | Paused), Running) => true,
            (Some(Running | Unresponsive | Paused), Unresponsive) | (Some(Running | Unresponsive), Paused) => true,
            (Some(Running | Unresponsive | Paused | Stopping), Stopping) => true,
            (Some(before), Stopped | Crashed) => !before.has_ended(),
            _ => false,
        };
        check(allowed, "a state followed one that it cannot follow")?;
        check(state != Paused || guest.paused, "a sandbox was called paused while it ran")?;
        check(!state.has_ended() || self.open_channels.is_empty(), "a channel outlived its generation")
    }

    fn end_process(&mut self, record: Record, guest: &Guest) -> Checked {
        let index = job_of(&record.id);
        let job = &guest.jobs[index];
        match record.fate {
            Fate::Exited(exit) => check(job.status == Some(exit.status), "a false status was stored")?,
            Fate::Lost => {
                self.seen.insert("a lost process");
                check(!job.is_running(), "a process was called lost while it ran")?;
            }
            Fate::Running => return Err("a process ended without a fate"),
        }
        check(self.stored.insert(index, record).is_some(), "a process ended that was never recorded")?;
        check(self.ended.insert(index), "a process ended twice")
    }
}
