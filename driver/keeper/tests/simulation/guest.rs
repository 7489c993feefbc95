//! The machine, the agent's tasks around its real table, and the programs.

use std::collections::{BTreeMap, VecDeque};

use berth_protocol::{
    ExitStatus, Frame, Key, Message, NextInput, Offsets, Order, Process, ProcessId, ProcessReport, ReaderId, Refusal,
    Request, Stream, Table,
};
use fastrand::Rng;

use crate::script::{Checked, Fault, INPUT, JOBS, OUTPUT, STATUS, bytes, check, job_of};
use crate::wire::{Hop, Read};

/// What has truly become of a program, over all generations.
#[derive(Default)]
pub struct Job {
    pub status: Option<ExitStatus>,
    pub written: Offsets,
    runs: u32,
    /// Set while this machine has it.
    key: Option<Key>,
    input_read: u64,
    input_ended: bool,
}

impl Job {
    pub fn is_running(&self) -> bool {
        self.key.is_some() && self.status.is_none()
    }

    pub fn has_ended_here(&self) -> bool {
        self.key.is_some() && self.status.is_some()
    }
}

pub struct Guest {
    pub jobs: [Job; JOBS],
    pub paused: bool,
    pub frozen: bool,
    pub flushed: bool,
    /// The control link, in each direction.
    pub notices: VecDeque<ProcessReport>,
    pub orders: VecDeque<Order>,
    /// The connections that are being served, with what each is attached to.
    pub channels: BTreeMap<usize, Option<(Key, ReaderId)>>,
    table: Table,
    fault: Option<Fault>,
}

impl Guest {
    pub fn new(jobs: [Job; JOBS], fault: Option<Fault>) -> Self {
        Self {
            jobs: jobs.map(|job| Job { key: None, ..job }),
            paused: false,
            frozen: false,
            flushed: false,
            notices: VecDeque::new(),
            orders: VecDeque::new(),
            channels: BTreeMap::new(),
            table: Table::new(300, 1000),
            fault,
        }
    }

    pub fn destroy(&mut self) {
        *self = Self::new(std::mem::take(&mut self.jobs), self.fault);
    }

    /// Becomes a copy of itself, which has its processes and none of its connections.
    pub fn restore(&mut self) -> Vec<ProcessReport> {
        for (key, reader) in std::mem::take(&mut self.channels).into_values().flatten() {
            self.table.get(key).unwrap().detach(reader);
        }
        self.notices.clear();
        self.orders.clear();
        self.paused = false;
        self.frozen = false;
        self.table.reports()
    }

    pub fn shut_down(&mut self) {
        for job in 0..JOBS {
            self.kill(job);
        }
        self.flushed = true;
    }

    pub fn obey(&mut self) {
        if let Some(Order::Kill(id)) = self.orders.pop_front() {
            self.kill(job_of(&id));
        }
    }

    fn kill(&mut self, job: usize) {
        self.exit(job, ExitStatus { signal: Some(9), ..ExitStatus::default() });
    }

    fn exit(&mut self, job: usize, status: ExitStatus) {
        let job = &mut self.jobs[job];
        if let (Some(key), None) = (job.key, job.status) {
            job.status = Some(status);
            self.table.get(key).unwrap().exited(status);
            self.notices.push_back(self.table.report(key).unwrap());
        }
    }

    /// One turn of the task that serves `connection`.
    pub fn serve(&mut self, connection: usize, hop: &mut Hop, random: &mut Rng) -> Checked {
        let mut attached = self.channels[&connection].map(|(key, reader)| (self.table.get(key).unwrap(), reader));
        if let Some((process, reader)) = &mut attached
            && !hop.down.is_full()
        {
            match process.poll(*reader) {
                Some(Frame::Message(Message::Credit(_))) if self.fault == Some(Fault::WithholdCredit) => {}
                Some(frame) => hop.down.send(frame),
                None => {}
            }
        }
        match (hop.up.read(random.usize(..200)), attached) {
            (Read::Nothing, _) => {}
            (Read::Frame(Frame::Input(data)), Some((process, reader))) => {
                let taken = data.is_empty() || process.exit().is_some() || process.receive_input(reader, data).is_ok();
                check(taken, "input was sent without credit")?;
            }
            (Read::Frame(Frame::Message(Message::InputEnd)), Some((process, reader))) => process.end_input(reader),
            (Read::Frame(frame @ Frame::Open(_)), None) => self.open(connection, hop, frame.into_open().unwrap())?,
            (_, attached) => {
                if let Some((process, reader)) = attached {
                    process.detach(reader);
                }
                self.channels.remove(&connection);
                hop.down.end();
            }
        }
        Ok(())
    }

    fn open(&mut self, connection: usize, hop: &mut Hop, request: Request) -> Checked {
        let (id, view) = match request {
            Request::Start { id, view, .. } => {
                self.start(&id)?;
                (id, view)
            }
            Request::Attach { id, view } => (id, view),
            other => panic!("{other:?}"),
        };
        let Some(key) = self.table.find(&id) else {
            hop.down.send(Message::Refused(Refusal::NoSuchProcess(id)));
            return Ok(());
        };
        match self.table.get(key).unwrap().attach(view) {
            Ok((reader, answer)) => {
                self.channels.insert(connection, Some((key, reader)));
                hop.down.send(Message::Attached(answer));
            }
            Err(refusal) => hop.down.send(Message::Refused(refusal)),
        }
        Ok(())
    }

    fn start(&mut self, id: &ProcessId) -> Checked {
        let job = &mut self.jobs[job_of(id)];
        if job.key.is_none() {
            job.runs += 1;
            job.key = Some(self.table.insert(id.clone(), Process::new(2 + job_of(id) as u32, false, true)));
        }
        check(job.runs == 1, "a command ran twice")
    }

    /// One turn of a program.
    pub fn run_job(&mut self, index: usize, random: &mut Rng) -> Checked {
        let job = &mut self.jobs[index];
        let (Some(key), None, false) = (job.key, job.status, self.frozen) else { return Ok(()) };
        let process = self.table.get(key).unwrap();
        match process.next_input() {
            Some(NextInput::Write(data)) => {
                check(data == bytes(index, job.input_read, data.len() as u64), "input is out of order")?;
                job.input_read += data.len() as u64;
                process.input_written(data.len());
            }
            Some(_) => job.input_ended = true,
            None => {}
        }
        let stream = Stream::BOTH[random.usize(..2)];
        if job.written[stream] < OUTPUT && process.wants_output(stream) {
            let len = random.u64(1..150).min(OUTPUT - job.written[stream]);
            self.table.append(key, stream, bytes(index + stream as usize, job.written[stream], len));
            job.written[stream] += len;
        } else if job.written == Offsets::from_fn(|_| OUTPUT) && job.input_ended {
            check(job.input_read == INPUT, "input ended early")?;
            self.exit(index, ExitStatus { exit_code: Some(STATUS), ..ExitStatus::default() });
        }
        Ok(())
    }
}
