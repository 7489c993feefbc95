//! The rules of start, attach and exit.
//!
//! A start is recorded before it is sent. Its record is withdrawn only when it is certain that nothing was started, so
//! a command may count as lost without having run, but never runs twice.

use std::collections::{HashMap, VecDeque};
use std::time::SystemTime;

use berth_model::ledger::{Fate, IdKind, Ledger, Record, Route};
use berth_model::{CloseReason, Code, Offsets, OnDisconnect, Position, ProcessId, ProcessSpec, Refusal, View};
use berth_protocol::{Exit, Frame, Message, Order, ProcessReport, Request, clip};
use ring::digest::{SHA256, digest};

use super::channels::ChannelId;
use super::effect::Effect;
use super::recordings::{Recorded, Recordings};

/// How much of a command is kept for people to read.
const SHOWN_COMMAND: usize = 512;
/// What a word costs beyond its length, so that many empty ones are cut too.
const WORD_OVERHEAD: usize = 4;

#[derive(Debug, Clone)]
pub struct Start {
    pub spec: ProcessSpec,
    pub id_kind: IdKind,
    pub on_disconnect: OnDisconnect,
}

/// Attaches a client to the process `id`, after starting it if asked to and if it has never run.
#[derive(Debug, Clone)]
pub struct ExecRequest {
    pub id: ProcessId,
    pub start: Option<Start>,
    pub view: View,
}

/// What to do for an [`ExecRequest`].
#[derive(Debug, Clone, PartialEq)]
pub enum Plan {
    /// Store this record, and pass the result to `start_recorded`, with nothing else done in between.
    Record(Record),
    /// Send this to the agent, and pass what comes back to `exec_answered`, even if the client has left by then.
    Ask(Request),
    /// The process belongs to an earlier generation, so answer from what is stored.
    Replay(Record),
}

/// What came of a [`Plan::Ask`].
#[derive(Debug, Clone, Copy)]
pub enum Response<'a> {
    /// The agent's first frame.
    Frame(&'a Frame),
    NotSent(&'a Refusal),
    /// The connection broke, so the agent may or may not have had the request.
    Unknown,
}

/// What the rest of the generation has to know of the main process.
#[derive(Debug, Clone, PartialEq)]
pub enum MainNews {
    DidNotStart(Refusal),
    Exited(Exit),
    /// Its client is gone, and it is to be killed for that.
    Abandoned,
}

/// One client's request, from its arrival until its channel is released.
#[derive(Debug)]
struct Session {
    request: ExecRequest,
    /// Whether the agent was asked to start the process.
    starts: bool,
    answered: bool,
    client_lost: bool,
    /// Its channel closed before the status.
    left_early: bool,
    is_recorded: bool,
    pid: Option<u32>,
}

/// The starts of one id that were sent before the agent had confirmed any.
#[derive(Debug, Default)]
struct Attempts {
    unanswered: u32,
    may_have_run: bool,
}

#[derive(Debug)]
pub struct Processes {
    generation: u64,
    ledger: Ledger,
    recorded: Recorded,
    pub recordings: Recordings,
    sessions: HashMap<ChannelId, Session>,
    attempts: HashMap<ProcessId, Attempts>,
    /// It has no order twice, so the ledger's limits bound it.
    pub orders: VecDeque<Order>,
    pub main_news: Vec<MainNews>,
    pub effects: Vec<Effect>,
}

impl Processes {
    pub fn new(generation: u64, ledger: Ledger, recorded: Recorded) -> Self {
        Self {
            generation,
            ledger,
            recorded,
            recordings: Recordings::default(),
            sessions: HashMap::new(),
            attempts: HashMap::new(),
            orders: VecDeque::new(),
            main_news: Vec::new(),
            effects: Vec::new(),
        }
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn open(&mut self, channel: ChannelId, request: ExecRequest, now: SystemTime) -> Result<Plan, Refusal> {
        let id = request.id.clone();
        let route = match &request.start {
            Some(start) => self.ledger.admit(new_record(&id, start, self.generation, now))?,
            None => self.ledger.route(&id)?,
        };
        let record = self.ledger.get(&id).cloned().ok_or_else(|| Refusal::NoSuchProcess(id.clone()))?;
        if route == Route::New {
            self.effects.push(Effect::OutputObsolete(id));
        }
        if route == Route::History {
            return Ok(Plan::Replay(record));
        }
        // An earlier start of this id may never have reached the guest, which starts it only once.
        let starts = request.start.is_some() && record.pid.is_none();
        self.sessions.insert(
            channel,
            Session {
                request,
                starts,
                answered: false,
                client_lost: false,
                left_early: false,
                is_recorded: false,
                pid: None,
            },
        );
        if route == Route::New { Ok(Plan::Record(record)) } else { self.request_for(channel).map(Plan::Ask) }
    }

    /// The start of a chosen id that cannot be stored is refused, lest it run twice.
    pub fn start_recorded(&mut self, channel: ChannelId, stored: Result<(), Refusal>) -> Result<Request, Refusal> {
        if let Err(failure) = stored
            && let Some(Session { request, .. }) = self.sessions.get(&channel)
            && request.start.as_ref().is_some_and(|start| start.id_kind != IdKind::Random)
        {
            self.ledger.remove(&request.id);
            self.sessions.remove(&channel);
            let why = format!("cannot record the process: {failure}");
            return Err(Refusal::new(failure.code(), why));
        }
        self.request_for(channel)
    }

    fn request_for(&mut self, channel: ChannelId) -> Result<Request, Refusal> {
        let Some(session) = self.sessions.get(&channel) else {
            return Err(Refusal::new(Code::Disconnected, "the channel has closed"));
        };
        let ExecRequest { id, start, view } = session.request.clone();
        match start {
            Some(start) if session.starts => {
                self.attempts.entry(id.clone()).or_default().unanswered += 1;
                // Until the recording takes the channel over, this keeps the process from outrunning it.
                let holds_output = view == View::Nothing && self.recorded != Recorded::None;
                let view = if holds_output { View::Follow { from: Position::Oldest, input: false } } else { view };
                Ok(Request::Start { id, spec: start.spec, view })
            }
            _ => Ok(Request::Attach { id, view }),
        }
    }

    pub fn answered(&mut self, channel: ChannelId, response: Response<'_>) {
        let Some(session) = self.sessions.get_mut(&channel) else { return };
        session.answered = true;
        let id = session.request.id.clone();
        if let Response::Frame(Frame::Message(Message::Attached(attached))) = response {
            session.pid = Some(attached.pid);
            let written = self.ledger.get(&id).map(|record| record.written).unwrap_or_default();
            self.report(&ProcessReport { id, pid: attached.pid, written, exit: None });
        } else if session.starts {
            self.start_unconfirmed(&id, certain_refusal(response));
        }
        self.kill_if_abandoned(channel);
        self.record_if_unwatched(channel);
    }

    /// The client that starts a process gets all of its output, unless it wants none or leaves.
    fn record_if_unwatched(&mut self, channel: ChannelId) {
        let Some(session) = self.sessions.get_mut(&channel) else { return };
        let unwatched = session.left_early || !matches!(session.request.view, View::Follow { .. });
        let wanted = match self.recorded {
            Recorded::None => false,
            Recorded::Unwatched => unwatched,
            Recorded::UnwatchedAndMain => unwatched || session.request.id.is_main(),
        };
        if wanted && session.starts && session.pid.is_some() && !session.is_recorded {
            session.is_recorded = true;
            self.recordings.want(&session.request.id);
        }
    }

    fn start_unconfirmed(&mut self, id: &ProcessId, refusal: Option<&Refusal>) {
        let Some(attempts) = self.attempts.get_mut(id) else { return };
        attempts.unanswered = attempts.unanswered.saturating_sub(1);
        let Some(refusal) = refusal else {
            attempts.may_have_run = true;
            return;
        };
        if attempts.unanswered == 0 && !attempts.may_have_run {
            self.attempts.remove(id);
            self.withdraw(id);
            if id.is_main() {
                self.main_news.push(MainNews::DidNotStart(refusal.clone()));
            }
        }
    }

    /// Frees an id.
    pub fn withdraw(&mut self, id: &ProcessId) {
        if self.ledger.get(id).is_some() {
            self.ledger.remove(id);
            self.effects.extend([Effect::LedgerShrank, Effect::OutputObsolete(id.clone())]);
        }
    }

    /// Frees the id of a process that has ended. What its clients still do or hear is nothing to the next of that id.
    pub fn retire(&mut self, id: &ProcessId) {
        self.sessions.retain(|_, session| session.request.id != *id);
        self.orders.retain(|order| *order != Order::Kill(id.clone()));
        self.attempts.remove(id);
        self.withdraw(id);
    }

    /// A status on a channel may overtake the agent's notice of it, and the ledger must know what the client does.
    pub fn exited(&mut self, channel: ChannelId, exit: Exit) {
        if let Some(Session { request, pid: Some(pid), .. }) = self.sessions.get(&channel) {
            self.report(&ProcessReport { id: request.id.clone(), pid: *pid, written: exit.offsets, exit: Some(exit) });
        }
    }

    /// Takes in what the agent says of a process.
    pub fn report(&mut self, report: &ProcessReport) {
        if self.ledger.route(&report.id) != Ok(Route::Guest) {
            return;
        }
        self.attempts.remove(&report.id);
        if let Some(ended) = self.ledger.update(report) {
            self.effects.push(Effect::ProcessEnded(ended.clone()));
        }
        self.note_if_main(report);
        while let Some(id) = self.ledger.evict() {
            self.effects.push(Effect::OutputObsolete(id.clone()));
            self.order(Order::Forget(id));
        }
    }

    /// The guest has just `present`; every other running process is lost.
    pub fn reconcile(&mut self, present: &[ProcessReport]) {
        self.attempts.clear();
        self.effects.extend(self.ledger.reconcile(present).into_iter().map(Effect::ProcessEnded));
        for report in present {
            self.note_if_main(report);
            let is_running = self.ledger.get(&report.id).is_some_and(|record| record.fate == Fate::Running);
            if is_running && self.recorded != Recorded::None {
                self.recordings.want(&report.id);
            }
        }
    }

    fn note_if_main(&mut self, report: &ProcessReport) {
        if report.id.is_main()
            && let Some(Record { fate: Fate::Exited(exit), .. }) = self.ledger.get(&report.id)
        {
            self.main_news.push(MainNews::Exited(*exit));
        }
    }

    pub fn channel_closed(&mut self, channel: ChannelId, reason: CloseReason) {
        use CloseReason::{Disconnected, ProtocolError, Reset, Unanswered};
        if let Some(session) = self.sessions.get_mut(&channel) {
            session.client_lost = matches!(reason, Disconnected | ProtocolError | Reset | Unanswered);
            session.left_early = reason != CloseReason::Exited;
        }
        self.kill_if_abandoned(channel);
        self.record_if_unwatched(channel);
    }

    /// The kill waits for the agent's answer, so that it cannot overtake the start.
    fn kill_if_abandoned(&mut self, channel: ChannelId) {
        let Some(Session { request, answered: true, client_lost: true, .. }) = self.sessions.get(&channel) else {
            return;
        };
        let asked_for_it = request.start.as_ref().is_some_and(|start| start.on_disconnect == OnDisconnect::Kill);
        if asked_for_it && request.view != View::Nothing {
            let id = request.id.clone();
            if id.is_main() {
                self.main_news.push(MainNews::Abandoned);
            }
            self.order(Order::Kill(id));
        }
    }

    pub fn release(&mut self, channel: ChannelId) {
        if self.sessions.get(&channel).is_some_and(|session| !session.answered) {
            self.answered(channel, Response::Unknown);
        }
        self.sessions.remove(&channel);
    }

    fn order(&mut self, order: Order) {
        if !self.orders.contains(&order) {
            self.orders.push_back(order);
        }
    }
}

/// Why nothing was started, if that is certain.
fn certain_refusal(response: Response<'_>) -> Option<&Refusal> {
    match response {
        Response::NotSent(refusal) => Some(refusal),
        // These turn down only the attaching, so the process is there.
        Response::Frame(Frame::Message(Message::Refused(
            Refusal::InputBusy | Refusal::OutputGone { .. } | Refusal::BeyondOutput { .. },
        ))) => None,
        Response::Frame(Frame::Message(Message::Refused(refusal))) => Some(refusal),
        Response::Frame(_) | Response::Unknown => None,
    }
}

fn new_record(id: &ProcessId, Start { spec, id_kind, .. }: &Start, generation: u64, now: SystemTime) -> Record {
    let sum = digest(&SHA256, spec.argv.join("\0").as_bytes());
    Record {
        id: id.clone(),
        id_kind: *id_kind,
        command: shown_command(&spec.argv),
        fingerprint: u64::from_be_bytes(*sum.as_ref().first_chunk().expect("a SHA-256 has 32 bytes")),
        generation,
        started_at: now.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64),
        pid: None,
        written: Offsets::default(),
        fate: Fate::Running,
        in_guest: true,
    }
}

fn shown_command(argv: &[String]) -> Vec<String> {
    let mut shown = Vec::new();
    let mut room = SHOWN_COMMAND;
    for word in argv {
        if room == 0 {
            break;
        }
        let word = clip(word, room);
        room = room.saturating_sub(word.len() + WORD_OVERHEAD);
        shown.push(word.to_owned());
    }
    shown
}
