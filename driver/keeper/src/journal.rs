//! Carries out the rules' effects: writes the status, the event log and the ledger, and drops old output.
//!
//! A full disk must not end a sandbox. States and statuses have room set aside, and whatever else cannot be written
//! waits in memory. Clients ask the keeper first.

use std::collections::VecDeque;
use std::time::SystemTime;

use berth_model::ledger::{Ledger, Record};
use berth_model::{Event, Happening, Result, State, Status, text};
use berth_store::output::OutputWriter;
use berth_store::records::event;
use berth_store::{LedgerFile, RotatingFile, SandboxFolder};
use bytes::Bytes;
use tokio::sync::broadcast;
use tracing::{debug, info, warn};

use crate::rules::Effect;

/// Each of the event log's two files.
const EVENT_LOG_LIMIT: u64 = 4 << 20;
/// Events that a follower may be behind.
const FOLLOWER_LAG: usize = 4096;
/// Events that may wait for room. Past that the oldest are dropped.
const MAX_UNSTORED: usize = 4096;
/// Set aside in the event log for changes of the sandbox's state.
const ROOM_FOR_STATES: u64 = 8 << 10;

#[derive(Debug)]
pub struct Journal {
    /// It is stored with each change of state.
    pub status: Status,
    pub output: OutputWriter,
    folder: SandboxFolder,
    events: RotatingFile,
    ledger: LedgerFile,
    followers: Option<broadcast::Sender<Bytes>>,
    unstored_events: VecDeque<Bytes>,
    ledger_is_behind: bool,
    status_is_behind: bool,
}

impl Journal {
    /// Stores `status`, which must work: clients learn the generation from it.
    pub fn open(folder: SandboxFolder, status: Status, kept_output: u64) -> Result<Self> {
        let previous = folder.written_status()?;
        folder.write_status(&status)?;
        let events = RotatingFile::open(folder.event_log(), EVENT_LOG_LIMIT)?;
        let ledger = LedgerFile::open(folder.ledger())?;
        let output = OutputWriter::new(folder.path().into(), kept_output);
        let mut journal = Self {
            status,
            output,
            folder,
            events,
            ledger,
            followers: None,
            unstored_events: VecDeque::new(),
            ledger_is_behind: false,
            status_is_behind: false,
        };
        if !previous.state.has_ended() {
            warn!(generation = previous.generation, "the last keeper died");
            let reason = Some(Status::KEEPER_DIED.into());
            journal.log(Happening::Sandbox { generation: previous.generation, state: State::Crashed, reason });
        }
        Ok(journal)
    }

    pub fn apply(&mut self, effect: Effect, ledger: &Ledger) {
        match effect {
            Effect::StateChanged { state, reason } => {
                // From here on, clients have only the file.
                if state.has_ended()
                    && let Err(error) = self.ledger.mend(ledger)
                {
                    warn!(%error, "cannot mend the ledger");
                }
                self.set_state(state, reason);
            }
            Effect::ChannelOpened(channel) => {
                debug!(id = channel.id, kind = ?channel.kind, "a channel opened");
                self.log(Happening::ChannelOpened(channel));
            }
            Effect::ChannelClosed(mut channel) => {
                debug!(id = channel.id, reason = ?channel.reason, by = ?channel.closed_by, "a channel closed");
                channel.closed_at = Some(text::timestamp(SystemTime::now()));
                self.log(Happening::ChannelClosed(channel));
            }
            Effect::ProcessEnded(record) => {
                debug!(id = %record.id, fate = ?record.fate, "a process ended");
                if let Err(error) = self.store_process(&record, ledger) {
                    warn!(%error, id = %record.id, "cannot store a process's status");
                    self.ledger_is_behind = true;
                }
                self.log(Happening::ProcessEnded((&record).into()));
            }
            Effect::OutOfMemory { process, kills } => {
                self.log(Happening::OutOfMemory { generation: self.status.generation, process, kills });
            }
            Effect::OutputObsolete(id) => {
                if let Err(error) = self.output.forget(&id) {
                    warn!(%error, %id, "cannot remove a process's output");
                }
            }
            Effect::LedgerShrank => {
                if let Err(error) = self.ledger.rewrite(ledger) {
                    warn!(%error, "cannot store the ledger, so a start that failed may later count as lost");
                    self.ledger_is_behind = true;
                }
            }
        }
    }

    /// The status, whose file is written anew if that has been damaged.
    pub fn mended_status(&self) -> Status {
        if let Err(error) = self.folder.mend_status(&self.status) {
            warn!(%error, "cannot mend the sandbox's state");
        }
        self.status.clone()
    }

    /// Tries again what could not be stored, whose first failure is in the log.
    pub fn catch_up(&mut self, ledger: &Ledger) {
        if self.store_events().is_err() {
            return;
        }
        if self.status_is_behind {
            self.status_is_behind = self.folder.write_status(&self.status).is_err();
        }
        if self.ledger_is_behind {
            self.ledger_is_behind = self.ledger.rewrite(ledger).is_err();
        }
    }

    fn store_events(&mut self) -> Result {
        while let Some(line) = self.unstored_events.front() {
            self.events.append_sparing(line, ROOM_FOR_STATES)?;
            self.unstored_events.pop_front();
        }
        Ok(())
    }

    /// Puts the whole ledger on the disk, where it outlasts the host's memory.
    pub fn sync_ledger(&mut self, ledger: &Ledger) -> Result {
        self.ledger.rewrite(ledger)?;
        berth_store::files::sync(&self.folder.ledger())
    }

    pub fn store_process(&mut self, record: &Record, ledger: &Ledger) -> Result {
        self.ledger.store(record, ledger)
    }

    /// The stored lines of the event log, and a receiver for each that follows them.
    pub fn follow(&mut self) -> Result<(Bytes, broadcast::Receiver<Bytes>)> {
        let mut stored = RotatingFile::read(&self.folder.event_log())?;
        stored.extend(self.unstored_events.iter().flatten());
        let followers = self.followers.get_or_insert_with(|| broadcast::Sender::new(FOLLOWER_LAG));
        Ok((stored.into(), followers.subscribe()))
    }

    fn set_state(&mut self, state: State, reason: Option<String>) {
        let generation = self.status.generation;
        info!(generation, reason, "the sandbox is {state}");
        self.change_status(|status| {
            *status = match reason.clone() {
                Some(reason) if state.has_ended() => status.clone().ended(state, reason),
                reason => Status { state, reason, ..status.clone() },
            }
        });
        self.log(Happening::Sandbox { generation, state, reason });
    }

    pub fn change_status(&mut self, change: impl FnOnce(&mut Status)) {
        let stored = self.status.clone();
        change(&mut self.status);
        if self.status != stored
            && let Err(error) = self.folder.write_status(&self.status)
        {
            warn!(%error, "cannot store the sandbox's state");
            self.status_is_behind = true;
        }
    }

    fn log(&mut self, what: Happening) {
        let is_state = matches!(what, Happening::Sandbox { .. });
        let line = match event::encode(Event { time: text::timestamp(SystemTime::now()), what }) {
            Ok(line) => Bytes::from(line),
            Err(error) => return warn!(%error, "cannot encode an event"),
        };
        self.unstored_events.push_back(line.clone());
        match self.store_events() {
            Ok(()) => {}
            // It takes the room that was set aside, and so overtakes the rest.
            Err(_) if is_state && self.events.append(&line).is_ok() => drop(self.unstored_events.pop_back()),
            Err(error) if self.unstored_events.len() > MAX_UNSTORED => {
                warn!(%error, "dropped an event that cannot be stored");
                self.unstored_events.pop_front();
            }
            Err(error) => warn!(%error, "cannot store an event yet"),
        }
        // Sending fails only once the last follower has left.
        if self.followers.as_ref().is_some_and(|followers| followers.send(line).is_err()) {
            self.followers = None;
        }
    }
}
