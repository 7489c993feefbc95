//! One generation of one sandbox: its three lifecycles, and the few rules that lead from one to another.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use berth_model::ledger::{Ledger, Record, Route};
use berth_model::{
    ChannelInfo, ChannelKind, Close, CloseReason, Code, ExitStatus, Expiry, Name, OnExpire, ProcessId, Refusal, Side,
    State, Status,
};
use berth_protocol::{Frame, Message, Order, ProcessReport, Request};

use super::channels::{ChannelId, ChannelLimits, Channels, NewChannel, is_client};
use super::effect::Effect;
use super::expiry::Timers;
use super::lifecycle::{Lifecycle, Need, Operation, RequestId, Step, StopRequest};
use super::outcome::Outcome;
use super::processes::{ExecRequest, MainNews, Plan, Processes, Response};
use super::recordings::Recorded;

/// As for a `berth stop`.
const EXPIRY_GRACE: Duration = Duration::from_secs(10);
/// Nobody is left to wait for its processes.
const LEASE_GRACE: Duration = Duration::from_secs(1);

/// After this many, a sandbox whose time is up is stopped instead.
const MAX_FAILED_SUSPENSIONS: u32 = 3;

/// All that the rules need to know of the sandbox.
#[derive(Debug, Clone)]
pub struct Config {
    pub name: Name,
    pub generation: u64,
    pub has_main: bool,
    /// A share or a volume may be owed its writes.
    pub writes_elsewhere: bool,
    /// Why it takes no snapshot with its memory, and why it cannot be suspended.
    pub obstacle_to_snapshots: Option<&'static str>,
    pub obstacle_to_suspending: Option<&'static str>,
    pub auto_remove: bool,
    /// Nobody could see why a helper waits, and its client has another sandbox's lock meanwhile.
    pub waits_for_room: bool,
    pub recorded: Recorded,
    pub limits: ChannelLimits,
}

/// A client that the table of channels does not tell enough of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    /// It listens on a host port.
    Forwarder,
    /// It keeps every process still.
    Exporter,
}

#[derive(Debug)]
pub struct Generation {
    config: Config,
    lifecycle: Lifecycle,
    processes: Processes,
    channels: Channels,
    /// From the main process's exit until the sandbox is told to end for it.
    main_exit: Option<ExitStatus>,
    timers: Timers,
    present: Vec<Presence>,
    /// Why it is stopping by itself.
    expired: Option<String>,
    /// The suspension that its expiry has asked for.
    expiry_request: Option<RequestId>,
    failed_suspensions: u32,
    /// Its processes outlast this generation.
    is_suspended: bool,
}

impl Generation {
    pub fn new(config: Config, ledger: Ledger) -> Self {
        Self {
            lifecycle: Lifecycle::new(config.name.clone()),
            processes: Processes::new(config.generation, ledger, config.recorded),
            channels: Channels::new(config.generation, config.limits),
            main_exit: None,
            timers: Timers::default(),
            present: Vec::new(),
            expired: None,
            expiry_request: None,
            failed_suspensions: 0,
            is_suspended: false,
            config,
        }
    }

    // What is to be done.

    pub fn take_effects(&mut self) -> Vec<Effect> {
        let mut effects = std::mem::take(&mut self.processes.effects);
        effects.append(&mut self.channels.effects);
        effects.append(&mut self.lifecycle.effects);
        effects
    }

    pub fn next_step(&mut self) -> Option<Step> {
        self.lifecycle.next_step()
    }

    pub fn next_order(&mut self) -> Option<Order> {
        self.processes.orders.pop_front()
    }

    /// A process whose output is to be written to the host, until [`Generation::recording_ended`].
    pub fn next_recording(&mut self) -> Option<ProcessId> {
        self.processes.recordings.take_next()
    }

    /// As [`Generation::next_recording`], for a task that has a channel to this process.
    pub fn take_recording(&mut self, id: &ProcessId) -> bool {
        self.processes.recordings.take(id)
    }

    /// Once this is set, the machine is to be destroyed, and then [`Generation::finish`] called.
    pub fn outcome(&self) -> Option<&Outcome> {
        self.lifecycle.outcome()
    }

    // What is so.

    pub fn state(&self) -> State {
        self.lifecycle.state()
    }

    pub fn name(&self) -> &Name {
        &self.lifecycle.name
    }

    /// Whether the guest has a reason to be slow in starting a process.
    pub fn is_excused(&self) -> bool {
        self.is_held() || self.present.contains(&Presence::Exporter)
    }

    pub fn has_channel_to(&self, id: &ProcessId) -> bool {
        !self.is_drained(|channel| channel.process.as_ref() == Some(id))
    }

    pub fn expired(&self) -> Option<&str> {
        self.expired.as_deref()
    }

    pub fn is_to_be_removed(&self) -> bool {
        self.config.auto_remove || (self.expired.is_some() && self.timers.expiry.action == OnExpire::Remove)
    }

    /// How often it wants [`Generation::look_at_time`], if at all.
    pub fn look_interval(&self) -> Option<Duration> {
        self.timers.look_interval()
    }

    pub fn ledger(&self) -> &Ledger {
        self.processes.ledger()
    }

    pub fn is_recording(&self, id: &ProcessId) -> bool {
        self.processes.recordings.contains(id)
    }

    pub fn has_recordings(&self) -> bool {
        !self.processes.recordings.is_empty()
    }

    pub fn channels(&self) -> Vec<ChannelInfo> {
        self.channels.list()
    }

    /// Whether a request may go ahead; `None` while it has to wait.
    pub fn admit(&self, need: Need) -> Option<Result<(), Refusal>> {
        self.lifecycle.admit(need)
    }

    /// Whether the sandbox's writes wait for room on the host.
    pub fn is_held(&self) -> bool {
        self.lifecycle.is_held()
    }

    /// The answer for whoever has asked for a stop; `None` while that is on its way.
    pub fn stop_result(&self) -> Option<Result<(), Refusal>> {
        match self.outcome() {
            Some(_) if !self.state().has_ended() => None,
            Some(crash @ Outcome::Crashed { .. }) => Some(Err(crash.refusal())),
            Some(_) => Some(Ok(())),
            None => self.lifecycle.refusal_if_held().map(Err),
        }
    }

    pub fn is_in_guest(&self, id: &ProcessId) -> bool {
        self.ledger().route(id) == Ok(Route::Guest)
    }

    pub fn refusal_if_held(&self) -> Option<Refusal> {
        self.lifecycle.refusal_if_held()
    }

    pub fn may_signal(&self, id: &ProcessId) -> Result<(), Refusal> {
        match self.ledger().route(id)? {
            Route::History => Err(Refusal::new(Code::ProcessEnded, format!("process {id} has already ended"))),
            Route::New | Route::Guest => Ok(()),
        }
    }

    // The sandbox.

    /// The agent has announced itself. `restored` are the processes that it has, if it was resumed from a snapshot.
    pub fn agent_connected(&mut self, restored: Option<&[ProcessReport]>) {
        // The main process runs again at each boot.
        if restored.is_none() && self.config.has_main {
            self.processes.withdraw(&ProcessId::main());
        }
        self.processes.reconcile(restored.unwrap_or(&[]));
        self.review();
    }

    pub fn booted(&mut self) {
        self.lifecycle.booted();
        self.review();
    }

    pub fn heartbeat_missed(&mut self) {
        self.lifecycle.heartbeat_missed();
    }

    pub fn heartbeat_answered(&mut self) {
        self.lifecycle.heartbeat_answered();
    }

    pub fn set_held(&mut self, held: bool) {
        if held && !self.config.waits_for_room {
            self.end(Outcome::out_of_room());
        }
        self.lifecycle.set_held(held);
    }

    pub fn request_pause(&mut self, paused: bool) -> RequestId {
        self.lifecycle.request(if paused { Operation::Pause } else { Operation::Resume })
    }

    pub fn request_snapshot(&mut self, folder: PathBuf) -> Result<RequestId, Refusal> {
        match self.config.obstacle_to_snapshots {
            Some(why) => Err(Refusal::new(Code::Unsupported, why)),
            None => Ok(self.lifecycle.request(Operation::Snapshot(folder))),
        }
    }

    pub fn request_disk_snapshot(&mut self, folder: PathBuf) -> RequestId {
        self.lifecycle.request(Operation::SnapshotDisk(folder))
    }

    pub fn request_suspension(&mut self) -> Result<RequestId, Refusal> {
        match self.config.obstacle_to_suspending {
            Some(why) => Err(Refusal::new(Code::Unsupported, why)),
            None => Ok(self.lifecycle.request(Operation::Suspend(Status::SUSPENDED.into()))),
        }
    }

    /// Its memory is on the disk, whatever the outcome is.
    pub fn set_suspended(&mut self) {
        self.is_suspended = true;
    }

    pub fn rename(&mut self, name: Name) {
        self.lifecycle.name = name;
    }

    pub fn set_expiry(&mut self, expiry: Expiry, restarts_ttl: bool, now: Duration) {
        self.timers.set(expiry, restarts_ttl, now);
    }

    /// Bytes have moved that no channel has carried.
    pub fn note_use(&mut self) {
        self.timers.note_use();
    }

    pub fn set_lease(&mut self, term: Option<Duration>, now: Duration) -> Result<(), Refusal> {
        if let Some(why) = self.expired.as_ref().filter(|_| self.config.auto_remove) {
            return Err(Refusal::new(Code::NoSuchSandbox, format!("the sandbox is removing itself, because {why}")));
        }
        self.timers.set_lease(term, now);
        Ok(())
    }

    pub fn look_at_time(&mut self, now: Duration) {
        // After one that has worked there is no further look.
        if self.expiry_request.take_if(|request| self.lifecycle.take_reply(*request).is_some()).is_some() {
            self.failed_suspensions += 1;
        }
        if self.expiry_request.is_some() || self.admit(Need::Staying) != Some(Ok(())) {
            return;
        }
        if let Some(why) = self.timers.look_at_lease(now) {
            self.config.auto_remove = true;
            self.expired = Some(why.clone());
            return self.request_stop(StopRequest { grace: LEASE_GRACE, why });
        }
        let Some(why) = self.timers.look(self.channels.has_client() || !self.present.is_empty(), now) else { return };
        let suspends = self.timers.expiry.action == OnExpire::Suspend;
        if suspends && self.failed_suspensions < MAX_FAILED_SUSPENSIONS {
            let why = format!("{} because {why}", Status::SUSPENDED);
            self.expiry_request = Some(self.lifecycle.request(Operation::Suspend(why)));
            return;
        }
        let why = if suspends { format!("{why}, and it could not be suspended") } else { why };
        self.expired = Some(why.clone());
        self.request_stop(StopRequest { grace: EXPIRY_GRACE, why });
    }

    pub fn arrive(&mut self, client: Presence) {
        self.present.push(client);
    }

    pub fn leave(&mut self, client: Presence) {
        if let Some(index) = self.present.iter().position(|present| *present == client) {
            self.present.swap_remove(index);
        }
        self.timers.note_use();
    }

    pub fn take_reply(&mut self, request: RequestId) -> Option<Result<(), Refusal>> {
        self.lifecycle.take_reply(request)
    }

    pub fn request_stop(&mut self, stop: StopRequest) {
        self.lifecycle.request_stop(stop);
    }

    pub fn step_done(&mut self, result: Result<(), Refusal>) {
        self.lifecycle.step_done(result);
        self.review();
    }

    /// Ends the generation at once. The first outcome stands.
    pub fn end(&mut self, outcome: Outcome) {
        self.lifecycle.end(outcome);
    }

    /// The machine is gone: what still ran is lost, and what was still open is closed.
    pub fn finish(&mut self) {
        let Some(outcome) = self.outcome().cloned() else { return };
        if !self.is_suspended {
            self.processes.reconcile(&[]);
        }
        self.channels.close_all(&outcome.close());
        self.lifecycle.finish(&outcome);
    }

    // Processes.

    /// The request must have been admitted, with [`Need::Working`] if it has a start.
    pub fn open_exec(&mut self, channel: ChannelId, request: ExecRequest, now: SystemTime) -> Result<Plan, Refusal> {
        let plan = self.processes.open(channel, request, now);
        plan.inspect_err(|refusal| self.refuse_channel(channel, refusal))
    }

    /// Frees the id of an SSH session that has ended, if it is one that may be replaced.
    pub fn renew_session(&mut self, id: &ProcessId) {
        if self.ledger().get(id).is_some_and(Record::can_be_renewed) {
            self.processes.withdraw(id);
        }
    }

    /// The agent must have forgotten it.
    pub fn retire(&mut self, id: &ProcessId) {
        self.processes.retire(id);
    }

    pub fn out_of_memory(&mut self, process: Option<ProcessId>, kills: u64) {
        let process = process.filter(|id| self.is_in_guest(id));
        self.processes.effects.push(Effect::OutOfMemory { process, kills });
    }

    pub fn start_recorded(&mut self, channel: ChannelId, stored: Result<(), Refusal>) -> Result<Request, Refusal> {
        let request = self.processes.start_recorded(channel, stored);
        request.inspect_err(|refusal| self.refuse_channel(channel, refusal))
    }

    pub fn exec_answered(&mut self, channel: ChannelId, response: Response<'_>) {
        self.processes.answered(channel, response);
        self.review();
    }

    pub fn process_reported(&mut self, report: &ProcessReport) {
        self.processes.report(report);
        self.review();
    }

    pub fn recording_ended(&mut self, id: &ProcessId) {
        self.processes.recordings.finish(id);
        self.review();
    }

    // Channels.

    /// Each channel that this opens is to be released, however its task ends.
    pub fn open_channel(&mut self, new: NewChannel, now: SystemTime) -> Result<ChannelId, Refusal> {
        if is_client(new.kind) {
            self.timers.note_use();
        }
        match self.outcome() {
            Some(outcome) if self.state().has_ended() => Err(outcome.refusal()),
            _ => self.channels.open(new, now),
        }
    }

    /// Records a channel that ends before it has begun.
    pub fn reject_channel(&mut self, new: NewChannel, close: Close, now: SystemTime) {
        self.channels.reject(new, close, now);
    }

    /// Notes a frame. It fails if the frame must not be passed on, and gives the reason if the frame ends the channel.
    pub fn note_frame(&mut self, channel: ChannelId, from: Side, frame: &Frame) -> Result<Option<Close>, Close> {
        let close = self.channels.note(channel, from, frame)?;
        match frame {
            Frame::Input(_) | Frame::Output(..) => self.timers.note_use(),
            Frame::Message(message) => {
                if let Message::Exited(exit) = message {
                    self.timers.note_use();
                    self.processes.exited(channel, *exit);
                }
                self.review();
            }
            Frame::Open(_) | Frame::Close(_) => {}
        }
        Ok(close)
    }

    /// Counts more data of the frame that was last noted from that side.
    pub fn count_bytes(&mut self, channel: ChannelId, from: Side, bytes: usize) {
        self.channels.count(channel, from, bytes);
    }

    /// Returns the reason that stands, which is the first.
    pub fn close_channel(&mut self, channel: ChannelId, close: Close) -> Close {
        let Some(close) = self.channels.close(channel, close.clone()) else {
            return self.outcome().map_or(close, Outcome::close);
        };
        self.processes.channel_closed(channel, close.reason);
        self.review();
        close
    }

    pub fn refuse_channel(&mut self, channel: ChannelId, refusal: &Refusal) {
        self.close_channel(channel, Close::new(CloseReason::Refused, Side::Host).because(refusal));
    }

    pub fn release_channel(&mut self, channel: ChannelId) {
        self.close_channel(channel, Close::new(CloseReason::Disconnected, Side::Host));
        self.processes.release(channel);
        self.channels.release(channel);
        self.review();
    }

    pub fn ssh_channel_opened(&mut self, parent: ChannelId, number: u32, target: &str, now: SystemTime) {
        self.channels.open_inner(parent, number, target, now);
    }

    pub fn ssh_channel_closed(&mut self, parent: ChannelId, number: u32, bytes_in: u64, bytes_out: u64, close: Close) {
        self.channels.close_inner(parent, number, bytes_in, bytes_out, close);
    }

    // From one lifecycle to another.

    fn review(&mut self) {
        for news in std::mem::take(&mut self.processes.main_news) {
            self.take_main_news(news);
        }
        // The sandbox ends with its main process, once its clients have all of that.
        if let Some(status) = self.main_exit
            && self.state() != State::Starting
            && self.is_drained(|channel| channel.process.as_ref().is_some_and(ProcessId::is_main))
        {
            self.main_exit = None;
            self.end_with_main(format!("its main process exited with status {}", status.code()));
        }
        // An SSH connection has no end of its own to wait for.
        if self.lifecycle.is_draining()
            && !self.has_recordings()
            && self.is_drained(|channel| channel.kind != ChannelKind::Ssh)
        {
            self.lifecycle.step_done(Ok(()));
        }
    }

    fn take_main_news(&mut self, news: MainNews) {
        match news {
            MainNews::Exited(exit) => self.main_exit = Some(exit.status),
            MainNews::DidNotStart(refusal) => self.end_with_main(format!("its main process did not start: {refusal}")),
            MainNews::Abandoned if self.config.auto_remove => {
                let why = "its client is gone".into();
                if self.config.writes_elsewhere {
                    self.request_stop(StopRequest { grace: Duration::ZERO, why });
                } else {
                    self.end(Outcome::Stopped { why });
                }
            }
            MainNews::Abandoned => {}
        }
    }

    fn is_drained(&self, counts: impl Fn(&ChannelInfo) -> bool) -> bool {
        !self.channels.undrained().any(counts)
    }

    fn end_with_main(&mut self, why: String) {
        // A disk that is about to be removed needs no flush. A TCP connection may still be owed bytes.
        if self.config.auto_remove && !self.config.writes_elsewhere && self.channels.is_empty() {
            self.end(Outcome::stopped(why));
        } else {
            self.request_stop(StopRequest { grace: Duration::ZERO, why });
        }
    }
}
