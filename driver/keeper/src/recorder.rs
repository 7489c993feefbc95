//! Writes to the host the output of the processes that the rules want recorded.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use berth_model::{Capability, Code, Error, Offsets, Position, ProcessId, Result, Stream, View};
use berth_protocol::{Frame, Message, Request};
use berth_runtime::link::{Link, LinkError};
use tokio::sync::Notify;
use tokio::time::sleep;
use tracing::{debug, warn};

use crate::agent::Agent;
use crate::guest::{Guest, OpenError, Opened};
use crate::machine::Machine;
use crate::room::Room;
use crate::rules::Generation;

/// Nothing tells a process that a descriptor has become free.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(100);

pub struct Recorder<M> {
    guest: Guest<M>,
    agent: Agent,
    room: Arc<Room>,
    /// Told after each write, and at the end of each recording.
    progress: Notify,
}

impl<M: Machine> Recorder<M> {
    pub fn new(guest: Guest<M>, agent: Agent, room: Arc<Room>) -> Arc<Self> {
        Arc::new(Self { guest, agent, room, progress: Notify::new() })
    }

    pub async fn run(self: Arc<Self>) -> Infallible {
        loop {
            let id = self.guest.shared.until(Generation::next_recording).await;
            tokio::spawn(self.clone().record(id, None));
        }
    }

    /// Takes over a client's link to a process, if that is to be recorded now. The process cannot run ahead of a link,
    /// so no byte is lost in between. Otherwise the link is given back.
    pub fn take_over(self: &Arc<Self>, id: &ProcessId, link: Link) -> Option<Link> {
        if !self.guest.shared.update(|rules| rules.take_recording(id)) {
            return Some(link);
        }
        tokio::spawn(self.clone().record(id.clone(), Some(link)));
        None
    }

    /// Waits until the host has a process's output up to these offsets, or will get no more of it.
    pub async fn catch_up(&self, id: &ProcessId, to: Offsets) {
        let shared = &self.guest.shared;
        loop {
            let progress = self.progress.notified();
            let is_behind = |stream| {
                shared.journal(|journal| journal.output.range(id, stream)).is_some_and(|kept| kept.end < to[stream])
            };
            if !shared.read(|rules| rules.is_recording(id)) || !Stream::BOTH.into_iter().any(is_behind) {
                return;
            }
            progress.await;
        }
    }

    async fn record(self: Arc<Self>, id: ProcessId, clients_link: Option<Link>) {
        if let Some((link, from)) = self.attach(&id, clients_link).await
            && let Err(error) = self.copy(&id, link, from).await
        {
            warn!(%error, %id, "a recording ended before its process did");
        }
        self.guest.shared.update(|rules| rules.recording_ended(&id));
        self.progress.notify_waiters();
    }

    async fn attach(&self, id: &ProcessId, mut clients_link: Option<Link>) -> Option<(Link, Offsets)> {
        let request = if self.agent.has(Capability::Recording) {
            if let Some(mut link) = clients_link.take() {
                match begin_again(&mut link).await {
                    Ok(from) => return Some((link, from)),
                    Err(error) => debug!(%error, %id, "the process's channel had ended already"),
                }
            }
            Request::Record { id: id.clone() }
        } else {
            Request::Attach { id: id.clone(), view: View::Follow { from: Position::Oldest, input: false } }
        };
        match self.open(&request).await {
            Ok(Opened { link, first: Frame::Message(Message::Attached(attached)), .. }) => {
                return Some((link, attached.from));
            }
            Ok(_) => warn!(%id, "the guest does not let a process be recorded"),
            Err(error) => warn!(?error, %id, "cannot record a process"),
        }
        None
    }

    /// Waits out a want of descriptors.
    async fn open(&self, request: &Request) -> Result<Opened, OpenError> {
        loop {
            match self.guest.open(request).await {
                Err(OpenError::NotSent(refusal)) if refusal.code() == Code::SystemError => sleep(SHORTAGE_PAUSE).await,
                opened => return opened,
            }
        }
    }

    async fn copy(&self, id: &ProcessId, mut link: Link, mut offsets: Offsets) -> Result<(), LinkError> {
        loop {
            match link.next().await? {
                Frame::Output(stream, data) => {
                    self.guest.shared.note_use();
                    if let Err(error) = self.write(id, stream, offsets[stream], &data).await {
                        warn!(%error, %id, %stream, "lost some of a process's output");
                    }
                    offsets[stream] = offsets[stream].saturating_add(data.len() as u64);
                    self.progress.notify_waiters();
                }
                Frame::Message(Message::Exited(_)) => return Ok(()),
                _ => {}
            }
        }
    }

    /// On a full disk or with no descriptor left it waits, and so in the end does the process.
    async fn write(&self, id: &ProcessId, stream: Stream, offset: u64, data: &[u8]) -> Result {
        loop {
            match self.guest.shared.journal(|journal| journal.output.write(id, stream, offset, data)) {
                Err(error) if error.code() == Code::NoSpace => self.room.wait().await,
                Err(error) if lacks_descriptors(&error) => sleep(SHORTAGE_PAUSE).await,
                written => return written,
            }
        }
    }
}

fn lacks_descriptors(error: &Error) -> bool {
    matches!(error, Error::File { error, .. } if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)))
}

/// Returns the offsets at which the link's output begins again. What was on its way to the client is dropped.
async fn begin_again(link: &mut Link) -> Result<Offsets, LinkError> {
    link.send(Message::Record).await?;
    loop {
        if let Frame::Message(Message::Attached(attached)) = link.next().await? {
            return Ok(attached.from);
        }
    }
}
