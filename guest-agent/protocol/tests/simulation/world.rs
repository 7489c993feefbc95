//! The three parties. Each step does for its state machines what the real tasks do, without the I/O.

use berth_protocol::channel::{Channel, ChannelKind, Close, CloseReason, Side};
use berth_protocol::frame::Frame;
use berth_protocol::ledger::{Fate, Ledger, Record, Route};
use berth_protocol::message::*;
use berth_protocol::process::{NextInput, Process, ReaderId};
use berth_protocol::progress::{ProcessEvent, Progress};
use berth_protocol::table::{Key, Table};

use crate::wire::{Read, Wire};

const JOBS: usize = 2;
const CLIENTS: usize = 4;
/// Each job writes this much to each stream, reads this much input, and exits with `STATUS`.
const OUTPUT: u64 = 900;
const INPUT: u64 = 60;
const STATUS: u8 = 7;

type Step = Result<(), String>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    ResumeAtTheOldestByte,
    ForgetTheLedger,
    TakeACutForAnExit,
    WithholdCredit,
}

fn bytes(salt: usize, from: u64, len: u64) -> Vec<u8> {
    (from..from + len).map(|offset| (offset * 31 + offset / 251 + salt as u64) as u8).collect()
}

fn id(job: usize) -> ProcessId {
    job.to_string().parse().unwrap()
}

fn check(holds: bool, otherwise: &str) -> Step {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

/// Client to keeper to agent, and back.
#[derive(Default)]
struct Connection {
    up: [Wire; 2],
    down: [Wire; 2],
    channel: Channel,
    reason: Option<Close>,
    attached: Option<(Key, ReaderId)>,
    agent_done: bool,
}

#[derive(Default)]
struct Client {
    connection: Option<usize>,
    progress: Option<Progress>,
    offsets: Offsets,
    input_sent: u64,
    done: bool,
}

#[derive(Default)]
struct Job {
    runs: u32,
    input_read: u64,
    input_ended: bool,
}

pub struct World {
    random: fastrand::Rng,
    fault: Option<Fault>,
    clients: [Client; CLIENTS],
    jobs: [Job; JOBS],
    connections: Vec<Connection>,
    ledger: Ledger,
    table: Table,
}

impl World {
    pub fn run(seed: u64, fault: Option<Fault>) -> Step {
        let (clients, jobs, connections, ledger) = Default::default();
        let mut world = Self {
            random: fastrand::Rng::with_seed(seed),
            fault,
            clients,
            jobs,
            connections,
            ledger,
            table: Table::new(300, 1000),
        };
        let (stormy, mut stalled) = (world.random.usize(..1500), 0);
        for step in 0..stormy + 30_000 {
            let open = |connection: &Connection| connection.reason.is_none();
            if world.clients.iter().all(|client| client.done) && !world.connections.iter().any(open) {
                let one_reason = world
                    .connections
                    .iter()
                    .all(|connection| connection.channel.closed() == connection.reason.as_ref());
                return check(one_reason, "a channel's reason changed");
            }
            let (actor, index) = (world.random.u8(..4), world.random.usize(..CLIENTS * JOBS));
            let live = world
                .connections
                .iter()
                .enumerate()
                .filter(|(_, connection)| open(connection) || !connection.agent_done);
            let connection = world.random.choice(live.map(|(index, _)| index).collect::<Vec<_>>());
            match (if step < stormy { world.random.u16(..1000) } else { u16::MAX }, actor, connection) {
                (0, ..) => world.next_generation(),
                (1..20, _, Some(connection)) => world.cut(connection),
                (20..30, ..) => stalled = actor,
                (..1000, ..) if actor == stalled => {}
                (_, 0, _) => world.client(index % CLIENTS)?,
                (_, 1, _) => world.job(index % JOBS)?,
                (_, 2, Some(connection)) => world.keeper(connection),
                (_, _, Some(connection)) => world.agent(connection)?,
                _ => {}
            }
        }
        Err("deadlock".into())
    }

    fn cut(&mut self, connection: usize) {
        let Connection { up, down, .. } = &mut self.connections[connection];
        let hop = self.random.usize(..2);
        up[hop].cut(&mut self.random);
        down[hop].cut(&mut self.random);
    }

    fn next_generation(&mut self) {
        for index in 0..self.connections.len() {
            self.close(index, Close::new(CloseReason::SandboxCrashed, Side::Host));
            self.connections[index].agent_done = true;
        }
        let stored: Vec<_> =
            self.ledger.records().into_iter().filter(|_| self.fault != Some(Fault::ForgetTheLedger)).cloned().collect();
        (self.table, self.ledger) = (Table::new(300, 1000), Ledger::load(stored));
        self.ledger.reconcile(&[]);
    }

    /// Several clients start each job. The first of them writes its input.
    fn client(&mut self, index: usize) -> Step {
        let (client, job, writes) = (&mut self.clients[index], index % JOBS, index < JOBS);
        let Some(connection) = client.connection else {
            if !client.done {
                let from = if self.fault == Some(Fault::ResumeAtTheOldestByte) {
                    Position::Oldest
                } else {
                    client.offsets.into()
                };
                let mut connection = Connection { channel: Channel::new(ChannelKind::Exec), ..Connection::default() };
                let view = View::Follow { from, input: writes };
                connection.up[0].send(Frame::open(&Request::Start { id: id(job), spec: ProcessSpec::default(), view }));
                (client.connection, client.progress) = (Some(self.connections.len()), None);
                self.connections.push(connection);
            }
            return Ok(());
        };
        let Connection { up: [up, _], down: [down, _], .. } = &mut self.connections[connection];
        if let Some(progress) = client.progress.as_mut().filter(|_| writes && client.input_sent <= INPUT) {
            let count =
                progress.spend(self.random.usize(..30).min((INPUT - client.input_sent) as usize)).unwrap_or(0) as u64;
            up.send(Frame::Input(bytes(job, client.input_sent, count).into()));
            client.input_sent += count;
            if client.input_sent == INPUT {
                client.input_sent += 1;
                up.send(Message::InputEnd);
                self.random.bool().then(|| up.end());
            }
        }
        let event = match (down.read(self.random.usize(..200)), &mut client.progress) {
            (Read::Nothing, _) => return Ok(()),
            (Read::Frame(Frame::Message(Message::Attached(attached))), None) => {
                (client.progress, client.input_sent) = (Some(Progress::new(&attached)), attached.input_offset);
                return Ok(());
            }
            (Read::Frame(Frame::Message(Message::Refused(refusal))), None) => {
                match refusal {
                    Refusal::OutputGone { stream, oldest } => client.offsets[stream] = oldest,
                    Refusal::InputBusy => {}
                    _ => client.done = true,
                }
                None
            }
            (Read::Frame(frame), Some(progress)) => progress.receive(frame).ok(),
            _ if self.fault == Some(Fault::TakeACutForAnExit) => {
                Some(Some(ProcessEvent::Exited(ExitStatus::default())))
            }
            _ => None,
        };
        match event {
            Some(Some(ProcessEvent::Output(stream, data))) => {
                let expected = bytes(job + stream as usize, client.offsets[stream], data.len() as u64);
                client.offsets[stream] += data.len() as u64;
                return check(data == expected, "output is out of order");
            }
            Some(Some(ProcessEvent::Exited(status))) => {
                check(
                    status.code() == STATUS && client.offsets == Offsets::from_fn(|_| OUTPUT),
                    "a false status, or one before the output's end",
                )?;
                client.done = true;
            }
            Some(_) => return Ok(()),
            None => {}
        }
        up.end();
        down.end();
        client.connection = None;
        Ok(())
    }

    fn close(&mut self, index: usize, close: Close) {
        let connection = &mut self.connections[index];
        let stands = connection.channel.close(close).clone();
        connection.reason.get_or_insert(stands);
        connection.up.iter_mut().chain(&mut connection.down).for_each(Wire::end);
    }

    fn keeper(&mut self, index: usize) {
        let Connection { up, down, channel, reason: None, .. } = &mut self.connections[index] else { return };
        let mut close = None;
        match up[0].read(self.random.usize(..200)) {
            Read::Frame(frame @ Frame::Open(_)) => {
                let Ok(Request::Start { id, .. }) = frame.clone().into_open() else { unreachable!() };
                let (command, written, fate) = (Vec::new(), Offsets::default(), Fate::Running);
                let record = Record {
                    id: id.clone(),
                    command,
                    fingerprint: 0,
                    generation: 0,
                    started_at: 0,
                    pid: None,
                    written,
                    fate,
                    in_guest: true,
                };
                if self.ledger.admit(record) == Ok(Route::History) {
                    channel.refuse(&Refusal::Lost(id.clone()), Side::Host);
                    down[0].send(Message::Refused(Refusal::Lost(id)));
                } else {
                    up[1].send(frame);
                }
            }
            Read::Frame(frame) => _ = channel.from_client(&frame).map(|()| up[1].send(frame)),
            Read::End(Some(error)) => close = Some(Close::violation(Side::Client, error)),
            // A client that has only stopped talking is still served.
            Read::End(None) if down[0].has_ended() => close = Some(Close::new(CloseReason::Disconnected, Side::Client)),
            _ => {}
        }
        match if down[0].is_full() { Read::Nothing } else { down[1].read(self.random.usize(..200)) } {
            Read::Frame(frame) => _ = channel.from_guest(&frame).map(|()| down[0].send(frame)),
            Read::End(_) => close = Some(Close::new(CloseReason::Disconnected, Side::Guest)),
            Read::Nothing => {}
        }
        channel.closed().cloned().or(close).into_iter().for_each(|close| self.close(index, close));
    }

    fn agent(&mut self, index: usize) -> Step {
        let Connection { up: [_, up], down: [_, down], attached, agent_done: done @ false, .. } =
            &mut self.connections[index]
        else {
            return Ok(());
        };
        let mut process = attached.and_then(|(key, reader)| Some((self.table.get(key)?, reader)));
        if let Some((process, reader)) = process.as_mut().filter(|_| !down.is_full()) {
            let withheld = |frame: &Frame| {
                matches!(frame, Frame::Message(Message::Credit(_))) && self.fault == Some(Fault::WithholdCredit)
            };
            process.poll(*reader).filter(|frame| !withheld(frame)).into_iter().for_each(|frame| down.send(frame));
        }
        match (up.read(self.random.usize(..200)), process) {
            (Read::Nothing, _) => {}
            (Read::Frame(Frame::Input(data)), Some((process, reader))) => {
                check(
                    data.is_empty() || process.exit().is_some() || process.receive_input(reader, data).is_ok(),
                    "input was sent without credit",
                )?;
            }
            (Read::Frame(Frame::Message(Message::InputEnd)), Some((process, reader))) => process.end_input(reader),
            (Read::Frame(frame @ Frame::Open(_)), None) => {
                let Ok(Request::Start { id, view, .. }) = frame.into_open() else { unreachable!() };
                let job = &mut self.jobs[id.to_string().parse::<usize>().unwrap()];
                let key = self.table.find(&id).unwrap_or_else(|| {
                    job.runs += 1;
                    self.table.insert(id, Process::new(2, false, true))
                });
                check(job.runs == 1, "a command ran twice")?;
                match self.table.get(key).unwrap().attach(view) {
                    Ok((reader, answer)) => {
                        *attached = Some((key, reader));
                        down.send(Message::Attached(answer));
                    }
                    Err(refusal) => down.send(Message::Refused(refusal)),
                }
            }
            (_, process) => {
                process.into_iter().for_each(|(process, reader)| process.detach(reader));
                *done = true;
                down.end();
            }
        }
        Ok(())
    }

    /// The program in the guest.
    fn job(&mut self, index: usize) -> Step {
        let (Some(key), job) = (self.table.find(&id(index)), &mut self.jobs[index]) else { return Ok(()) };
        let (process, stream) = (self.table.get(key).unwrap(), Stream::BOTH[self.random.usize(..2)]);
        match process.next_input() {
            Some(NextInput::Write(data)) => {
                check(data == bytes(index, job.input_read, data.len() as u64), "input is out of order")?;
                job.input_read += data.len() as u64;
                process.input_written(data.len());
            }
            next => job.input_ended |= next.is_some(),
        }
        let written = process.written();
        if written[stream] < OUTPUT && process.wants_output(stream) {
            let len = self.random.u64(1..150).min(OUTPUT - written[stream]);
            self.table.append(key, stream, bytes(index + stream as usize, written[stream], len));
        } else if written == Offsets::from_fn(|_| OUTPUT) && job.input_ended && process.exit().is_none() {
            check(job.input_read == INPUT, "input ended early")?;
            process.exited(ExitStatus { exit_code: Some(STATUS), ..ExitStatus::default() });
            self.ledger.update(&self.table.report(key).unwrap());
        }
        Ok(())
    }
}
