//! A client that starts its job again after every lost connection, from where it had read to.

use berth_protocol::{
    Code, ExitStatus, Frame, Message, Offsets, Position, ProcessEvent, ProcessId, ProcessSpec, Progress, Refusal,
    Request, View,
};
use fastrand::Rng;

use crate::guest::Job;
use crate::script::{Checked, Fault, INPUT, TETHERED_JOB, bytes, check, job_of};
use crate::wire::{Hop, Read};

pub struct Client {
    pub id: ProcessId,
    pub connection: Option<usize>,
    pub done: bool,
    writes: bool,
    fault: Option<Fault>,
    progress: Option<Progress>,
    offsets: Offsets,
    input_sent: u64,
    input_ended: bool,
}

impl Client {
    pub fn new(id: ProcessId, writes: bool, fault: Option<Fault>) -> Self {
        let offsets = Offsets::default();
        Self {
            id,
            connection: None,
            done: false,
            writes,
            fault,
            progress: None,
            offsets,
            input_sent: 0,
            input_ended: false,
        }
    }

    pub fn connect(&mut self, connection: usize, hop: &mut Hop) {
        let from =
            if self.fault == Some(Fault::ResumeAtTheOldestByte) { Position::Oldest } else { self.offsets.into() };
        let view = View::Follow { from, input: self.writes };
        hop.up.send(Frame::open(&Request::Start { id: self.id.clone(), spec: ProcessSpec::default(), view }));
        self.connection = Some(connection);
        self.progress = None;
    }

    pub fn step(&mut self, hop: &mut Hop, job: &Job, random: &mut Rng) -> Checked {
        self.write(hop, random);
        match (hop.down.read(random.usize(..200)), &mut self.progress) {
            (Read::Nothing, _) => {}
            (Read::Frame(Frame::Message(Message::Attached(attached))), None) => {
                self.progress = Some(Progress::new(&attached));
                self.input_sent = attached.input_offset;
                self.input_ended = false;
            }
            (Read::Frame(Frame::Message(Message::Refused(refusal))), None) => self.refused(hop, &refusal),
            (Read::Frame(frame), Some(progress)) => match progress.receive(frame) {
                Ok(Some(ProcessEvent::Output(stream, data))) => {
                    let expected = bytes(job_of(&self.id) + stream as usize, self.offsets[stream], data.len() as u64);
                    self.offsets[stream] += data.len() as u64;
                    check(data == expected, "output is out of order")?;
                }
                Ok(Some(ProcessEvent::Exited(status))) => self.exited(hop, job, status)?,
                Ok(_) => {}
                Err(_) => self.lost(hop),
            },
            _ if self.fault == Some(Fault::TakeACutForAnExit) => self.exited(hop, job, ExitStatus::default())?,
            _ => self.lost(hop),
        }
        Ok(())
    }

    fn write(&mut self, hop: &mut Hop, random: &mut Rng) {
        let Some(progress) = &mut self.progress else { return };
        if !self.writes || self.input_ended {
            return;
        }
        let count = progress.spend(random.usize(..30).min((INPUT - self.input_sent) as usize)).unwrap_or(0) as u64;
        hop.up.send(Frame::Input(bytes(job_of(&self.id), self.input_sent, count).into()));
        self.input_sent += count;
        if self.input_sent == INPUT {
            self.input_ended = true;
            hop.up.send(Message::InputEnd);
            if random.bool() {
                hop.up.end();
            }
        }
    }

    fn refused(&mut self, hop: &mut Hop, refusal: &Refusal) {
        match refusal {
            Refusal::OutputGone { stream, oldest } => self.offsets[*stream] = *oldest,
            other => self.done = other.code() == Code::ProcessLost,
        }
        self.hang_up(hop);
    }

    fn exited(&mut self, hop: &mut Hop, job: &Job, status: ExitStatus) -> Checked {
        check(job.status == Some(status), "a false status")?;
        check(self.offsets == job.written, "a status came before the output's end")?;
        self.done = true;
        self.hang_up(hop);
        Ok(())
    }

    fn lost(&mut self, hop: &mut Hop) {
        self.done = job_of(&self.id) == TETHERED_JOB;
        self.hang_up(hop);
    }

    fn hang_up(&mut self, hop: &mut Hop) {
        hop.end();
        self.connection = None;
    }
}
