//! The table of open channels. Each open and each close is logged, once.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_protocol::channel::{Channel, clip};
use berth_protocol::frame::{Frame, FrameError};
use nix::sys::resource::{Resource, getrlimit};
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::Keeper;
use crate::{ChannelInfo, ChannelKind, ChannelState, Close, CloseReason, Happening, Refusal, Result, Side, text};

/// Channels that clients may have open at once.
const MAX_CLIENT: usize = 2048;
/// Connections that the guest may have open. They are counted apart, so that it cannot crowd out its clients.
const MAX_EGRESS: usize = 1024;
/// Channels inside SSH connections that are recorded.
const MAX_INNER: usize = 4096;

struct Entry {
    info: ChannelInfo,
    channel: Channel,
}

#[derive(Default)]
struct Table {
    open: BTreeMap<u64, Entry>,
    /// By the SSH connection, and the agent's number within it.
    inner: BTreeMap<(u64, u32), u64>,
    count: u64,
}

pub struct Channels {
    table: Mutex<Table>,
    drained: Notify,
    client: (usize, Arc<Semaphore>),
    egress: (usize, Arc<Semaphore>),
}

/// One open channel, held by the task that serves it.
pub struct Ticket {
    keeper: Arc<Keeper>,
    pub number: u64,
    _place: OwnedSemaphorePermit,
}

impl Entry {
    fn info(&self) -> ChannelInfo {
        ChannelInfo {
            state: self.channel.state(),
            bytes_in: self.channel.bytes_in,
            bytes_out: self.channel.bytes_out,
            ..self.info.clone()
        }
    }
}

impl Channels {
    pub fn new() -> Result<Self> {
        // A channel takes up to three descriptors, so a low hard limit lowers ours.
        let affordable = (getrlimit(Resource::RLIMIT_NOFILE)?.0 as usize).saturating_sub(64) / 3;
        let limit = |most: usize| (most * affordable.min(MAX_CLIENT + MAX_EGRESS) / (MAX_CLIENT + MAX_EGRESS)).max(1);
        let [client, egress] =
            [MAX_CLIENT, MAX_EGRESS].map(|most| (limit(most), Arc::new(Semaphore::new(limit(most)))));
        Ok(Self { table: Mutex::default(), drained: Notify::new(), client, egress })
    }

    pub fn list(&self) -> Vec<ChannelInfo> {
        self.table.lock().open.values().map(Entry::info).collect()
    }

    /// Waits until none of the channels that `counts` has more to come from the guest.
    pub async fn until_drained(&self, counts: impl Fn(&ChannelInfo) -> bool) {
        loop {
            let drained = self.drained.notified();
            if !self.table.lock().open.values().any(|entry| !entry.channel.output_ended() && counts(&entry.info)) {
                return;
            }
            drained.await;
        }
    }

    fn insert(&self, keeper: &Keeper, kind: ChannelKind, describe: impl FnOnce(&mut ChannelInfo)) -> u64 {
        let (mut table, generation) = (self.table.lock(), keeper.boot.generation);
        table.count += 1;
        let number = table.count;
        let mut info = ChannelInfo {
            id: format!("{generation}.{number}"),
            kind,
            process: None,
            target: None,
            parent: None,
            name: None,
            rule: None,
            generation,
            state: ChannelState::Opening,
            reason: None,
            detail: None,
            closed_by: None,
            bytes_in: 0,
            bytes_out: 0,
            opened_at: text::now(),
            closed_at: None,
        };
        describe(&mut info);
        keeper.log(Happening::ChannelOpened(info.clone()));
        table.open.insert(number, Entry { info, channel: Channel::new(kind) });
        number
    }

    /// Returns the reason that stands, which is the first.
    fn close(&self, keeper: &Keeper, number: u64, close: Close) -> Close {
        let Some(mut entry) = self.table.lock().open.remove(&number) else { return close };
        let close = entry.channel.close(close).clone();
        let inside: Vec<_> =
            self.table.lock().inner.extract_if((number, 0)..=(number, u32::MAX), |_, _| true).collect();
        inside.into_iter().for_each(|(_, inner)| _ = self.close(keeper, inner, close.clone()));
        let mut info = entry.info();
        info.close(&close, Some(text::now()));
        keeper.log(Happening::ChannelClosed(info));
        self.drained.notify_waiters();
        close
    }

    pub fn close_all(&self, keeper: &Keeper, close: &Close) {
        let numbers: Vec<_> = self.table.lock().open.keys().copied().collect();
        numbers.into_iter().for_each(|number| _ = self.close(keeper, number, close.clone()));
    }

    /// Records a channel that ends before it has begun.
    pub fn stillborn(&self, keeper: &Keeper, kind: ChannelKind, close: Close, describe: impl FnOnce(&mut ChannelInfo)) {
        self.close(keeper, self.insert(keeper, kind, describe), close);
    }

    /// Past the limit, the new channel is recorded as closed, and the rest go on.
    pub fn open(
        &self,
        keeper: &Arc<Keeper>,
        kind: ChannelKind,
        describe: impl FnOnce(&mut ChannelInfo),
    ) -> Result<Ticket, Refusal> {
        let (limit, places) = if kind == ChannelKind::Egress { &self.egress } else { &self.client };
        match places.clone().try_acquire_owned() {
            Ok(_place) => Ok(Ticket { keeper: keeper.clone(), number: self.insert(keeper, kind, describe), _place }),
            Err(_) => {
                let why = format!("the limit of {limit} open channels is reached; close some");
                self.stillborn(keeper, kind, Close::new(CloseReason::Limit, Side::Host).because(&why), describe);
                Err(Refusal::Other(why))
            }
        }
    }

    pub fn open_inner(&self, keeper: &Keeper, parent: u64, inner: u32, target: &str) {
        let table = self.table.lock();
        let has_room = table.inner.len() < MAX_INNER && !table.inner.contains_key(&(parent, inner));
        let carrier = table
            .open
            .get(&parent)
            .filter(|entry| has_room && entry.info.kind == ChannelKind::Ssh && entry.info.parent.is_none());
        let Some(id) = carrier.map(|entry| entry.info.id.clone()) else { return };
        drop(table);
        let number = self.insert(keeper, ChannelKind::Ssh, |info| {
            (info.parent, info.target) = (Some(id), Some(clip(target, 200).into()))
        });
        let mut table = self.table.lock();
        table.inner.insert((parent, inner), number);
        table
            .open
            .get_mut(&number)
            .map(|entry| entry.channel.from_guest(&berth_protocol::message::Message::Accepted.into()));
    }

    pub fn close_inner(&self, keeper: &Keeper, parent: u64, inner: u32, bytes: (u64, u64), close: Close) {
        let mut table = self.table.lock();
        let Some(number) = table.inner.remove(&(parent, inner)) else { return };
        let close = Close::new(close.reason, close.by).because(close.detail);
        if let Some(entry) = table.open.get_mut(&number) {
            (entry.channel.bytes_in, entry.channel.bytes_out) = bytes;
            let _ = entry.channel.from_guest(&close.clone().into());
        }
        drop(table);
        self.close(keeper, number, close);
    }
}

impl Ticket {
    /// Notes a frame. It fails if the frame must not be passed on, and gives the reason if the frame ends the channel.
    pub fn note(&self, from: Side, frame: &Frame) -> Result<Option<Close>, Close> {
        let mut table = self.keeper.channels.table.lock();
        let violation = || Close::violation(from, FrameError::Unexpected);
        let channel = &mut table.open.get_mut(&self.number).ok_or_else(violation)?.channel;
        if from == Side::Client { channel.from_client(frame) } else { channel.from_guest(frame) }
            .map_err(|_| violation())?;
        channel.output_ended().then(|| self.keeper.channels.drained.notify_waiters());
        let finished = channel
            .drained()
            .filter(|_| !channel.carries_process())
            .map(|first| Close::new(CloseReason::Finished, first));
        Ok(channel.closed().cloned().or(finished))
    }

    pub fn close(&self, close: Close) -> Close {
        self.keeper.channels.close(&self.keeper, self.number, close)
    }

    pub fn refuse(&self, refusal: Refusal) -> Refusal {
        self.close(Close::new(CloseReason::Refused, Side::Host).because(&refusal));
        refusal
    }
}

impl Drop for Ticket {
    /// No channel stays in the table after its task has gone, however that went.
    fn drop(&mut self) {
        self.close(Close::new(CloseReason::Disconnected, Side::Host));
    }
}
