//! A generation from start to end.
//!
//! ```text
//! starting ─► running ⇄ unresponsive
//!    │           ⇅ paused
//!    │           └─► stopping ─► stopped
//!    └─── from any of these ───► crashed
//! ```
//!
//! A suspension goes straight to `stopped`. Pauses, resumes, snapshots, suspensions and the stop take turns.
//! Each is a job of [`Step`]s, which are handed out one at a time.

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::time::Duration;

use berth_model::{Code, Name, Refusal, State, Status};

use super::effect::Effect;
use super::outcome::Outcome;

/// What a request needs of the sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// It has booted, and has not ended.
    Booted,
    /// Nor is it stopping.
    Staying,
    /// Nor is it paused, so the guest can answer.
    Awake,
    /// Nor is it held for want of room on the host, so the guest can start something.
    Working,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Operation {
    Pause,
    Resume,
    /// Saves the sandbox into this folder.
    Snapshot(PathBuf),
    /// The same without its memory.
    SnapshotDisk(PathBuf),
    /// Saves the sandbox in its own folder, and ends it for this reason.
    Suspend(String),
}

impl Operation {
    /// The step that saves it, if it is one that does.
    fn saving_step(&self) -> Option<Step> {
        match self {
            Self::Pause | Self::Resume => None,
            Self::Snapshot(folder) => Some(Step::Save(folder.clone())),
            Self::SnapshotDisk(folder) => Some(Step::SaveDisk(folder.clone())),
            Self::Suspend(_) => Some(Step::SaveSuspension),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RequestId(u64);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StopRequest {
    /// How long the processes get to end by themselves.
    pub grace: Duration,
    pub why: String,
}

/// One thing for the machine or the guest to do. Its result goes to `step_done`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    PauseMachine,
    ResumeMachine,
    /// For a paused sandbox whose suspension has failed.
    PauseAgain,
    /// Frozen processes stay so in a copy until that has fresh entropy, its name and the time.
    FreezeProcesses,
    ThawProcesses,
    /// Stores the ledger, and then the machine, so that the ledger knows of no exit that the copy has not seen.
    Save(PathBuf),
    /// Has the guest write out what it has cached, so that its disks are whole without its memory.
    Flush,
    SaveDisk(PathBuf),
    SaveSuspension,
    /// Lets the machine run for its stop, whether berth has paused it or someone else has stopped it.
    Wake,
    /// Sees whether a silent guest still lives.
    Probe {
        grace: Duration,
    },
    /// Ends the processes, and flushes the disk.
    ShutDown {
        grace: Duration,
    },
    /// Gives clients and recordings time to read the rest of their output. It is cut short once they have.
    Drain,
}

#[derive(Debug)]
enum Purpose {
    Request(RequestId, Operation),
    Stop { stop: StopRequest, was_silent: bool },
}

#[derive(Debug)]
struct Job {
    purpose: Purpose,
    step: Step,
    handed_out: bool,
    /// The first failure of its steps.
    failure: Option<Refusal>,
}

impl Job {
    fn step_after_this(&self, state: State) -> Option<Step> {
        let fine = self.failure.is_none();
        match &self.purpose {
            // Whatever fails, the sandbox goes on.
            Purpose::Request(_, operation) => match (&self.step, operation.saving_step()?) {
                (Step::ThawProcesses, _) if state == State::Paused => Some(Step::PauseAgain),
                (Step::ThawProcesses | Step::PauseAgain, _) => None,
                (Step::ResumeMachine, _) => Some(Step::ThawProcesses),
                _ if !fine => Some(Step::ResumeMachine),
                (Step::Wake, _) => Some(Step::FreezeProcesses),
                (Step::FreezeProcesses, Step::Save(_)) | (Step::Flush, _) => Some(Step::PauseMachine),
                (Step::FreezeProcesses, _) => Some(Step::Flush),
                (Step::PauseMachine, save) => Some(save),
                (Step::SaveSuspension, _) => None,
                _ => Some(Step::ResumeMachine),
            },
            Purpose::Stop { stop, was_silent } if fine => match self.step {
                Step::Wake if *was_silent => Some(Step::Probe { grace: stop.grace }),
                Step::Wake | Step::Probe { .. } => Some(Step::ShutDown { grace: stop.grace }),
                Step::ShutDown { .. } => Some(Step::Drain),
                _ => None,
            },
            _ => None,
        }
    }
}

#[derive(Debug)]
pub struct Lifecycle {
    pub name: Name,
    state: State,
    /// Its writes wait for room on the host.
    held: bool,
    job: Option<Job>,
    queue: VecDeque<(RequestId, Operation)>,
    stop: Option<StopRequest>,
    replies: HashMap<RequestId, Result<(), Refusal>>,
    requests: u64,
    outcome: Option<Outcome>,
    pub effects: Vec<Effect>,
}

impl Lifecycle {
    pub fn new(name: Name) -> Self {
        Self {
            name,
            state: State::Starting,
            held: false,
            job: None,
            queue: VecDeque::new(),
            stop: None,
            replies: HashMap::new(),
            requests: 0,
            outcome: None,
            effects: vec![Effect::StateChanged { state: State::Starting, reason: None }],
        }
    }

    pub fn state(&self) -> State {
        self.state
    }

    /// Once this is set, the machine is to be destroyed, and then [`Lifecycle::finish`] called.
    pub fn outcome(&self) -> Option<&Outcome> {
        self.outcome.as_ref()
    }

    /// `None` while the request has to wait.
    pub fn admit(&self, need: Need) -> Option<Result<(), Refusal>> {
        let name = &self.name;
        if let Some(outcome) = &self.outcome {
            // Whoever is refused must find the stored state ended too.
            return self.state.has_ended().then(|| Err(outcome.refusal()));
        }
        match (self.state, need) {
            (State::Starting, _) => None,
            // It may yet fail, and otherwise the client wakes the sandbox or is told to.
            (_, Need::Staying | Need::Working) if self.is_suspending() => None,
            (State::Paused, Need::Awake | Need::Working) => {
                Some(Err(Refusal::new(Code::Paused, format!("sandbox {name} is paused; run `berth resume {name}`"))))
            }
            (State::Stopping, Need::Staying | Need::Awake | Need::Working) => Some(Err(self.refusal_while_stopping())),
            (_, Need::Working) if self.held => self.refusal_if_held().map(Err),
            _ => Some(Ok(())),
        }
    }

    fn is_suspending(&self) -> bool {
        matches!(&self.job, Some(Job { purpose: Purpose::Request(_, Operation::Suspend(_)), .. }))
    }

    fn refusal_while_stopping(&self) -> Refusal {
        Refusal::new(Code::Stopping, format!("sandbox {0} is stopping; run `berth start {0}`", self.name))
    }

    pub fn refusal_if_held(&self) -> Option<Refusal> {
        self.held.then(|| Refusal::new(Code::NoSpace, Status::HELD))
    }

    pub fn is_held(&self) -> bool {
        self.held
    }

    pub fn set_held(&mut self, held: bool) {
        if self.held == held || self.outcome.is_some() {
            return;
        }
        self.held = held;
        match self.state {
            // No process has run yet, so nothing is lost, and whoever started it is not left to wait.
            State::Starting => self.end(Outcome::out_of_room()),
            State::Running | State::Unresponsive => self.set_running(),
            State::Stopping => self.set_stopping(),
            State::Paused | State::Stopped | State::Crashed => {}
        }
    }

    fn set_running(&mut self) {
        if self.held {
            self.set_state(State::Unresponsive, Some(Status::HELD.into()));
        } else {
            self.set_state(State::Running, None);
        }
    }

    fn set_stopping(&mut self) {
        let reason = self
            .stop
            .as_ref()
            .map(|stop| if self.held { format!("{}; {}", stop.why, Status::HELD) } else { stop.why.clone() });
        self.set_state(State::Stopping, reason);
    }

    pub fn booted(&mut self) {
        if self.state == State::Starting && self.outcome.is_none() {
            self.set_state(State::Running, None);
            self.begin_next_job();
        }
    }

    pub fn heartbeat_missed(&mut self) {
        // A guest that stands still for its snapshot is not at fault.
        if self.state == State::Running && self.job.is_none() {
            self.set_state(State::Unresponsive, Some("the guest missed a heartbeat".into()));
        }
    }

    pub fn heartbeat_answered(&mut self) {
        if self.state == State::Unresponsive && !self.held {
            self.set_state(State::Running, None);
        }
    }

    pub fn request(&mut self, operation: Operation) -> RequestId {
        self.requests += 1;
        let id = RequestId(self.requests);
        self.queue.push_back((id, operation));
        self.begin_next_job();
        id
    }

    pub fn take_reply(&mut self, id: RequestId) -> Option<Result<(), Refusal>> {
        self.replies.remove(&id)
    }

    /// The first request stands. It waits for the job in hand, and goes before those in the queue.
    pub fn request_stop(&mut self, stop: StopRequest) {
        if self.state == State::Starting {
            return self.end(Outcome::stopped(stop.why));
        }
        if self.stop.is_none() {
            self.stop = Some(stop);
            self.begin_next_job();
        }
    }

    /// Ends the generation at once, and cuts any job short. The first outcome stands.
    pub fn end(&mut self, outcome: Outcome) {
        self.outcome.get_or_insert(outcome);
    }

    /// The machine is gone.
    pub fn finish(&mut self, outcome: &Outcome) {
        if let Some(Job { purpose: Purpose::Request(id, _), .. }) = self.job.take() {
            self.replies.insert(id, Err(outcome.refusal()));
        }
        self.set_state(outcome.state(), Some(outcome.close().detail));
        self.begin_next_job();
    }

    pub fn next_step(&mut self) -> Option<Step> {
        let job = self.job.as_mut()?;
        if job.handed_out || self.outcome.is_some() {
            return None;
        }
        job.handed_out = true;
        Some(job.step.clone())
    }

    pub fn step_done(&mut self, result: Result<(), Refusal>) {
        let Some(mut job) = self.job.take_if(|_| self.outcome.is_none()) else { return };
        // The processes thaw when the guest next reads its link, so an answer that is merely late is no failure.
        let thaws_later = job.step == Step::ThawProcesses
            && result.as_ref().is_err_and(|refusal| refusal.code() == Code::GuestUnresponsive);
        if job.failure.is_none() && !thaws_later {
            job.failure = result.err();
        }
        match job.step_after_this(self.state) {
            Some(step) => self.job = Some(Job { step, handed_out: false, ..job }),
            None => self.complete(job),
        }
    }

    pub fn is_draining(&self) -> bool {
        self.job.as_ref().is_some_and(|job| job.step == Step::Drain)
    }

    fn complete(&mut self, job: Job) {
        match (job.purpose, job.failure) {
            (Purpose::Stop { stop, .. }, None) => self.end(Outcome::stopped(stop.why)),
            (Purpose::Stop { stop: StopRequest { why, .. }, .. }, Some(failure)) => {
                let cause = match failure.code() {
                    Code::GuestUnresponsive => "the guest did not answer".into(),
                    _ => failure.to_string(),
                };
                self.end(Outcome::crashed(failure.code(), format!("{why}; {cause}, {}", Status::NOT_FLUSHED)));
            }
            (Purpose::Request(id, _), Some(refusal)) => {
                self.replies.insert(id, Err(refusal));
            }
            (Purpose::Request(id, operation), None) => {
                match operation {
                    Operation::Pause => self.set_state(State::Paused, None),
                    Operation::Resume => self.set_running(),
                    Operation::Snapshot(_) | Operation::SnapshotDisk(_) => {}
                    Operation::Suspend(why) => self.end(Outcome::stopped(why)),
                }
                self.replies.insert(id, Ok(()));
            }
        }
        self.begin_next_job();
    }

    fn begin_next_job(&mut self) {
        if self.job.is_none()
            && self.outcome.is_none()
            && let Some(stop) = self.stop.clone()
        {
            self.begin_stop(stop);
        }
        // Nothing comes after a stop, so the queue need not wait for it.
        while self.job.is_none() || self.state == State::Stopping {
            let Some((_, operation)) = self.queue.front() else { return };
            let need = match operation {
                Operation::Snapshot(_) | Operation::SnapshotDisk(_) => Need::Working,
                Operation::Suspend(_) if self.state != State::Paused => Need::Working,
                Operation::Pause | Operation::Resume | Operation::Suspend(_) => Need::Staying,
            };
            let Some(admission) = self.admit(need) else { return };
            let Some((id, operation)) = self.queue.pop_front() else { return };
            match admission.map(|()| self.first_step(&operation)) {
                Ok(Some(step)) => self.begin(Purpose::Request(id, operation), step),
                done_or_refused => {
                    self.replies.insert(id, done_or_refused.map(drop));
                }
            }
        }
    }

    /// `None` if the sandbox is as the operation would leave it.
    fn first_step(&self, operation: &Operation) -> Option<Step> {
        match (operation, self.state == State::Paused) {
            (Operation::Pause, false) => Some(Step::PauseMachine),
            (Operation::Resume, true) => Some(Step::ResumeMachine),
            (Operation::Pause, true) | (Operation::Resume, false) => None,
            (Operation::Suspend(_), true) => Some(Step::Wake),
            (Operation::Snapshot(_) | Operation::SnapshotDisk(_) | Operation::Suspend(_), _) => {
                Some(Step::FreezeProcesses)
            }
        }
    }

    fn begin_stop(&mut self, stop: StopRequest) {
        let was_silent = self.state == State::Unresponsive;
        self.set_stopping();
        self.begin(Purpose::Stop { stop, was_silent }, Step::Wake);
    }

    fn begin(&mut self, purpose: Purpose, step: Step) {
        self.job = Some(Job { purpose, step, handed_out: false, failure: None });
    }

    fn set_state(&mut self, state: State, reason: Option<String>) {
        self.state = state;
        self.effects.push(Effect::StateChanged { state, reason });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRACE: Duration = Duration::from_secs(1);

    fn running() -> Lifecycle {
        let mut lifecycle = Lifecycle::new("s".parse().unwrap());
        lifecycle.booted();
        lifecycle
    }

    fn stop(why: &str) -> StopRequest {
        StopRequest { grace: GRACE, why: why.into() }
    }

    /// Does every step that is due, and fails the one given.
    fn work(lifecycle: &mut Lifecycle, failing: Option<Step>) -> Vec<Step> {
        let mut done = Vec::new();
        while let Some(step) = lifecycle.next_step() {
            let fails = failing.as_ref() == Some(&step);
            lifecycle.step_done(if fails { Err(Refusal::new(Code::NoSpace, "full")) } else { Ok(()) });
            done.push(step);
        }
        done
    }

    #[test]
    fn a_failed_snapshot_leaves_the_sandbox_running() {
        let mut lifecycle = running();
        let request = lifecycle.request(Operation::Snapshot("to".into()));
        let save = Step::Save("to".into());
        assert_eq!(
            work(&mut lifecycle, Some(save.clone())),
            [Step::FreezeProcesses, Step::PauseMachine, save, Step::ResumeMachine, Step::ThawProcesses]
        );
        assert_eq!(lifecycle.take_reply(request).unwrap().unwrap_err().code(), Code::NoSpace);
        assert_eq!(lifecycle.state(), State::Running);
    }

    #[test]
    fn a_snapshot_fails_if_its_processes_stay_frozen_but_not_if_they_thaw_late() {
        for (code, succeeds) in [(Code::GuestFailed, false), (Code::GuestUnresponsive, true)] {
            let mut lifecycle = running();
            let request = lifecycle.request(Operation::Snapshot("to".into()));
            while let Some(step) = lifecycle.next_step() {
                lifecycle.step_done(if step == Step::ThawProcesses { Err(Refusal::new(code, "no")) } else { Ok(()) });
            }
            assert_eq!(lifecycle.take_reply(request).unwrap().is_ok(), succeeds, "{code}");
        }
    }

    #[test]
    fn a_stop_waits_for_the_job_in_hand_and_refuses_the_queue() {
        let mut lifecycle = running();
        let pause = lifecycle.request(Operation::Pause);
        let resume = lifecycle.request(Operation::Resume);
        lifecycle.request_stop(stop("first"));
        lifecycle.request_stop(stop("second"));
        assert_eq!(
            work(&mut lifecycle, None),
            [Step::PauseMachine, Step::Wake, Step::ShutDown { grace: GRACE }, Step::Drain]
        );
        assert_eq!(lifecycle.take_reply(pause), Some(Ok(())));
        assert_eq!(lifecycle.take_reply(resume).unwrap().unwrap_err().code(), Code::Stopping);
        assert_eq!(lifecycle.outcome(), Some(&Outcome::stopped("first")));
    }

    #[test]
    fn a_stop_that_the_guest_does_not_answer_says_so() {
        let mut lifecycle = running();
        lifecycle.heartbeat_missed();
        lifecycle.request_stop(stop("asked"));
        assert_eq!(
            work(&mut lifecycle, Some(Step::Probe { grace: GRACE })),
            [Step::Wake, Step::Probe { grace: GRACE }]
        );
        assert!(lifecycle.outcome().unwrap().close().detail.ends_with("its disk was not flushed"));
        assert_eq!(lifecycle.outcome().unwrap().state(), State::Crashed);
    }

    #[test]
    fn a_held_sandbox_is_not_running_whatever_its_guest_answers() {
        let mut lifecycle = running();
        lifecycle.set_held(true);
        lifecycle.heartbeat_answered();
        for operation in [Operation::Pause, Operation::Resume] {
            lifecycle.request(operation);
            work(&mut lifecycle, None);
        }
        assert_eq!(lifecycle.state(), State::Unresponsive);
        assert_eq!(lifecycle.admit(Need::Working).unwrap().unwrap_err().code(), Code::NoSpace);
        lifecycle.set_held(false);
        assert_eq!((lifecycle.state(), lifecycle.admit(Need::Working)), (State::Running, Some(Ok(()))));
    }

    #[test]
    fn a_guest_that_is_being_saved_misses_no_heartbeat() {
        let mut lifecycle = running();
        lifecycle.request(Operation::Snapshot("to".into()));
        lifecycle.heartbeat_missed();
        assert_eq!(lifecycle.state(), State::Running);
    }

    #[test]
    fn requests_wait_out_the_boot_and_hear_why_it_failed() {
        let mut lifecycle = Lifecycle::new("s".parse().unwrap());
        let pause = lifecycle.request(Operation::Pause);
        let outcome = Outcome::crashed(Code::BootFailed, "no kernel");
        lifecycle.end(outcome.clone());
        assert_eq!((lifecycle.admit(Need::Booted), lifecycle.take_reply(pause)), (None, None));
        lifecycle.finish(&outcome);
        assert_eq!(lifecycle.admit(Need::Booted), Some(Err(Refusal::new(Code::BootFailed, "no kernel"))));
        assert_eq!(lifecycle.take_reply(pause), lifecycle.admit(Need::Booted));
    }
}
