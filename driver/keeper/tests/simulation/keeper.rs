//! One generation's other tasks around the real rules: the operator's requests, and the steps that those lead to.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_keeper::rules::{ChannelLimits, Config, Effect, Generation, Outcome, Recorded, RequestId, Step, StopRequest};
use berth_model::ledger::{Fate, Ledger};
use berth_model::{Code, ProcessId, Refusal, State};
use fastrand::Rng;

use crate::audit::Audit;
use crate::guest::Guest;
use crate::script::{Checked, check, job_of};
use crate::session::Session;

pub struct Keeper {
    pub rules: Generation,
    /// By connection.
    pub sessions: BTreeMap<usize, Session>,
    /// The step that has been handed out and not done yet.
    pub step: Option<Step>,
    /// The processes that are being recorded.
    pub recordings: Vec<ProcessId>,
    /// Those that have had no reply yet.
    pub requests: Vec<RequestId>,
    /// Whether a stop has been asked for that needs the guest to flush its disk.
    owes_flush: bool,
}

impl Keeper {
    pub fn new(generation: u64, has_main: bool, ledger: Ledger) -> Self {
        let config = Config {
            name: "simulated".parse().unwrap(),
            generation,
            has_main,
            writes_elsewhere: false,
            obstacle_to_snapshots: None,
            obstacle_to_suspending: None,
            auto_remove: false,
            waits_for_room: true,
            recorded: Recorded::UnwatchedAndMain,
            limits: ChannelLimits::for_descriptors(1 << 20),
        };
        let rules = Generation::new(config, ledger);
        Self {
            rules,
            sessions: BTreeMap::new(),
            step: None,
            recordings: Vec::new(),
            requests: Vec::new(),
            owes_flush: false,
        }
    }

    /// Something that an operator, or bad luck, does to the sandbox.
    pub fn disturb(&mut self, guest: &Guest, audit: &mut Audit, random: &mut Rng) {
        match random.u8(..19) {
            0..3 => self.requests.push(self.rules.request_pause(true)),
            3..8 => self.requests.push(self.rules.request_pause(false)),
            8..10 => self.requests.push(self.rules.request_snapshot("snapshot".into()).unwrap()),
            10 if random.bool() => self.requests.push(self.rules.request_disk_snapshot("snapshot".into())),
            10 => self.requests.push(self.rules.request_suspension().unwrap()),
            11..13 => self.rules.heartbeat_missed(),
            13 => self.rules.heartbeat_answered(),
            14 => {
                if guest.frozen {
                    audit.seen.insert("a stop during a snapshot");
                }
                self.owes_flush |= self.rules.state() != State::Starting;
                self.rules.request_stop(StopRequest { grace: Duration::ZERO, why: "asked".into() });
            }
            15..18 => self.rules.set_held(random.u8(..3) == 0),
            _ => self.rules.end(Outcome::crashed(Code::MachineFailed, "the machine was killed")),
        }
    }

    /// Takes up a recording, and ends those whose processes have.
    pub fn record(&mut self, guest: &Guest) -> Checked {
        if let Some(id) = self.rules.next_recording() {
            check(!self.recordings.contains(&id), "a process was recorded twice at once")?;
            self.recordings.push(id);
        }
        for id in self.recordings.extract_if(.., |id| !guest.jobs[job_of(id)].is_running()) {
            self.rules.recording_ended(&id);
        }
        Ok(())
    }

    /// Takes the next step, or does the one in hand. Returns the ledger that was saved, if that step saved the machine.
    pub fn work(&mut self, guest: &mut Guest, fails: bool) -> Result<Option<Ledger>, &'static str> {
        let Some(step) = self.step.take() else {
            self.step = self.rules.next_step();
            return Ok(None);
        };
        // The machine does not fail to pause or resume: it dies instead.
        if fails && !matches!(step, Step::PauseMachine | Step::PauseAgain | Step::ResumeMachine | Step::ThawProcesses) {
            self.rules.step_done(Err(Refusal::new(Code::GuestUnresponsive, "it failed")));
            return Ok(None);
        }
        let saved = self.perform(&step, guest)?;
        self.rules.step_done(Ok(()));
        Ok(saved)
    }

    fn perform(&mut self, step: &Step, guest: &mut Guest) -> Result<Option<Ledger>, &'static str> {
        let needs_agent = matches!(
            step,
            Step::FreezeProcesses | Step::ThawProcesses | Step::Flush | Step::Probe { .. } | Step::ShutDown { .. }
        );
        check(!needs_agent || !guest.paused, "a paused guest was asked a question")?;
        match step {
            Step::PauseMachine | Step::PauseAgain => guest.paused = true,
            Step::ResumeMachine | Step::Wake => guest.paused = false,
            Step::FreezeProcesses => guest.frozen = true,
            Step::ThawProcesses => guest.frozen = false,
            Step::Save(_) => return self.save(guest).map(Some),
            Step::ShutDown { .. } => guest.shut_down(),
            Step::SaveDisk(_) => self.save(guest).map(drop)?,
            Step::SaveSuspension => {
                self.save(guest)?;
                guest.flushed = true;
            }
            Step::Flush => check(guest.frozen, "a disk was flushed for saving while processes ran")?,
            Step::Probe { .. } | Step::Drain => {}
        }
        Ok(None)
    }

    fn save(&self, guest: &Guest) -> Result<Ledger, &'static str> {
        check(guest.paused && guest.frozen, "a machine was saved while it or its processes ran")?;
        let records = self.rules.ledger().records();
        for record in &records {
            let seen = !matches!(record.fate, Fate::Exited(_)) || guest.jobs[job_of(&record.id)].status.is_some();
            check(seen, "a snapshot's ledger has an exit that its guest has not seen")?;
        }
        Ok(Ledger::load(records.into_iter().cloned()))
    }

    /// Stores what the rules want stored, and takes their replies.
    pub fn settle(&mut self, audit: &mut Audit, guest: &Guest) -> Checked {
        for effect in self.rules.take_effects() {
            if audit.state != Some(State::Stopping) {
                self.check_main_was_read(&effect)?;
            }
            audit.apply(effect, self.rules.ledger(), guest)?;
        }
        check(audit.state == Some(self.rules.state()), "the stored state is out of date")?;
        check(!self.rules.is_held() || audit.state != Some(State::Running), "a held sandbox was called running")?;
        self.requests.retain(|request| self.rules.take_reply(*request).is_none());
        let at_rest = self.requests.is_empty() && self.rules.outcome().is_none() && audit.state == Some(State::Running);
        check(!at_rest || !(guest.paused || guest.frozen), "a sandbox was called running while it stood still")
    }

    fn check_main_was_read(&self, effect: &Effect) -> Checked {
        let Effect::StateChanged { state: State::Stopping, reason: Some(reason) } = effect else { return Ok(()) };
        // A stop that had to wait for a request may find clients that came meanwhile.
        let at_once = reason.contains("main process exited") && self.requests.is_empty();
        let unread = self.sessions.values().any(|session| matches!(session, Session::Carrying { job: 0, .. }));
        check(!(at_once && unread), "a sandbox stopped before a client had all of its main process's output")
    }

    /// A stop that did not flush the disk has to say so.
    pub fn check_outcome(&self, guest: &Guest) -> Checked {
        let clean = matches!(self.rules.outcome(), Some(Outcome::Stopped { .. }));
        check(!(clean && self.owes_flush) || guest.flushed, "a stop claimed a flush that did not happen")
    }
}
