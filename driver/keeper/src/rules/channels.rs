//! The table of open channels. Each open and each close is reported, once.

use std::collections::{BTreeMap, HashSet};
use std::time::SystemTime;

use berth_model::{ChannelInfo, ChannelKind, ChannelState, Close, CloseReason, Code, ProcessId, Refusal, Side, text};
use berth_protocol::{Channel, Frame, FrameError, Message, clip};

use super::effect::Effect;

const MAX_CLIENT: usize = 2048;
const MAX_EGRESS: usize = 1024;
/// When forwarded connections have taken every place, other clients get one more for each this many.
const PLACES_PER_SPARE: usize = 32;
/// Channels inside SSH connections that are recorded.
const MAX_INNER: usize = 4096;
const DESCRIPTORS_PER_CHANNEL: u64 = 3;
const KEEPERS_OWN_DESCRIPTORS: u64 = 64;
const MAX_TARGET: usize = 200;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelId(pub u64);

/// How many channels may be open at once. The guest's are counted apart, so that it cannot crowd out its clients.
#[derive(Debug, Clone, Copy)]
pub struct ChannelLimits {
    pub client: usize,
    pub egress: usize,
}

impl ChannelLimits {
    /// A low limit on descriptors lowers both in proportion.
    pub fn for_descriptors(descriptors: u64) -> Self {
        let affordable = descriptors.saturating_sub(KEEPERS_OWN_DESCRIPTORS) / DESCRIPTORS_PER_CHANNEL;
        let total = MAX_CLIENT + MAX_EGRESS;
        let share = |most: usize| (most * (affordable as usize).min(total) / total).max(1);
        Self { client: share(MAX_CLIENT), egress: share(MAX_EGRESS) }
    }
}

/// What is known of a channel when it opens. [`ChannelInfo`] describes the fields.
#[derive(Debug, Clone)]
pub struct NewChannel {
    pub kind: ChannelKind,
    pub process: Option<ProcessId>,
    pub target: Option<String>,
    pub parent: Option<String>,
    pub name: Option<String>,
    pub rule: Option<String>,
}

impl NewChannel {
    pub fn of(kind: ChannelKind) -> Self {
        Self { kind, process: None, target: None, parent: None, name: None, rule: None }
    }

    pub fn to(kind: ChannelKind, target: &str) -> Self {
        Self { target: Some(clip(target, MAX_TARGET).into()), ..Self::of(kind) }
    }
}

pub fn is_client(kind: ChannelKind) -> bool {
    matches!(kind, ChannelKind::Exec | ChannelKind::Ssh | ChannelKind::Copy)
}

#[derive(Debug)]
struct Entry {
    info: ChannelInfo,
    channel: Channel,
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

#[derive(Debug)]
pub struct Channels {
    generation: u64,
    limits: ChannelLimits,
    open: BTreeMap<ChannelId, Entry>,
    /// A channel counts against its limit until it is released, because it has its descriptors until then.
    client_places: HashSet<ChannelId>,
    forward_places: HashSet<ChannelId>,
    egress_places: HashSet<ChannelId>,
    /// By the SSH connection, and the agent's number within it.
    inner: BTreeMap<(ChannelId, u32), ChannelId>,
    count: u64,
    pub effects: Vec<Effect>,
}

impl Channels {
    pub fn new(generation: u64, limits: ChannelLimits) -> Self {
        Self {
            generation,
            limits,
            open: BTreeMap::new(),
            client_places: HashSet::new(),
            forward_places: HashSet::new(),
            egress_places: HashSet::new(),
            inner: BTreeMap::new(),
            count: 0,
            effects: Vec::new(),
        }
    }

    pub fn list(&self) -> Vec<ChannelInfo> {
        self.open.values().map(Entry::info).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// A TCP connection is none: it may stay open for days with nobody behind it.
    pub fn has_client(&self) -> bool {
        self.open.values().any(|entry| is_client(entry.info.kind))
    }

    /// The open channels on which more is to come from the guest.
    pub fn undrained(&self) -> impl Iterator<Item = &ChannelInfo> {
        self.open.values().filter(|entry| !entry.channel.output_ended()).map(|entry| &entry.info)
    }

    /// Past the limit, the new channel is recorded as closed, and the rest go on.
    pub fn open(&mut self, new: NewChannel, now: SystemTime) -> Result<ChannelId, Refusal> {
        let kind = new.kind;
        let id = self.insert(new, now);
        let limit = if kind == ChannelKind::Egress { self.limits.egress } else { self.limits.client };
        let has_shared_room = self.client_places.len() + self.forward_places.len() < limit;
        let (has_room, places) = match kind {
            ChannelKind::Egress => (self.egress_places.len() < limit, &mut self.egress_places),
            ChannelKind::Forward => (has_shared_room, &mut self.forward_places),
            // Whoever can reach a port must not be able to keep an exec out, such as a pod's probe.
            _ => (has_shared_room || self.client_places.len() < limit / PLACES_PER_SPARE, &mut self.client_places),
        };
        if has_room {
            places.insert(id);
            return Ok(id);
        }
        let why = format!("the limit of {limit} open channels is reached; close some");
        self.close(id, Close::new(CloseReason::Limit, Side::Host).because(&why));
        Err(Refusal::new(Code::LimitReached, why))
    }

    /// Records a channel that ends before it has begun.
    pub fn reject(&mut self, new: NewChannel, close: Close, now: SystemTime) {
        let id = self.insert(new, now);
        self.close(id, close);
    }

    fn insert(&mut self, new: NewChannel, now: SystemTime) -> ChannelId {
        self.count += 1;
        let info = ChannelInfo {
            id: format!("{}.{}", self.generation, self.count),
            kind: new.kind,
            process: new.process,
            target: new.target,
            parent: new.parent,
            name: new.name,
            rule: new.rule,
            generation: self.generation,
            state: ChannelState::Opening,
            reason: None,
            detail: None,
            closed_by: None,
            bytes_in: 0,
            bytes_out: 0,
            opened_at: text::timestamp(now),
            closed_at: None,
        };
        self.effects.push(Effect::ChannelOpened(info.clone()));
        self.open.insert(ChannelId(self.count), Entry { info, channel: Channel::new(new.kind) });
        ChannelId(self.count)
    }

    /// Notes a frame. It fails if the frame must not be passed on, and gives the reason if the frame ends the channel.
    pub fn note(&mut self, id: ChannelId, from: Side, frame: &Frame) -> Result<Option<Close>, Close> {
        let violation = || Close::violation(from, FrameError::Unexpected);
        let channel = &mut self.open.get_mut(&id).ok_or_else(violation)?.channel;
        let noted = if from == Side::Client { channel.from_client(frame) } else { channel.from_guest(frame) };
        if noted.is_err() {
            return Err(violation());
        }
        Ok(match (channel.closed(), channel.drained()) {
            (Some(close), _) => Some(close.clone()),
            (None, Some(first)) if !channel.carries_process() => Some(Close::new(CloseReason::Finished, first)),
            _ => None,
        })
    }

    pub fn count(&mut self, id: ChannelId, from: Side, bytes: usize) {
        if let Some(entry) = self.open.get_mut(&id) {
            entry.channel.count(from, bytes);
        }
    }

    /// Returns the reason that stands, which is the first; `None` if the channel was closed already.
    pub fn close(&mut self, id: ChannelId, close: Close) -> Option<Close> {
        let mut entry = self.open.remove(&id)?;
        let close = entry.channel.close(close).clone();
        let inside: Vec<_> = self.inner.extract_if((id, 0)..=(id, u32::MAX), |_, _| true).collect();
        for (_, inner) in inside {
            self.close(inner, close.clone());
        }
        let mut info = entry.info();
        info.mark_closed(&close);
        self.effects.push(Effect::ChannelClosed(info));
        Some(close)
    }

    pub fn close_all(&mut self, close: &Close) {
        while let Some(&id) = self.open.keys().next() {
            self.close(id, close.clone());
        }
    }

    pub fn release(&mut self, id: ChannelId) {
        self.client_places.remove(&id);
        self.forward_places.remove(&id);
        self.egress_places.remove(&id);
    }

    /// What the agent says of anything but an open SSH connection, or past the limit, is not recorded.
    pub fn open_inner(&mut self, parent: ChannelId, number: u32, target: &str, now: SystemTime) {
        let Some(Entry { info: carrier, .. }) = self.open.get(&parent) else { return };
        let is_connection = carrier.kind == ChannelKind::Ssh && carrier.parent.is_none();
        if !is_connection || self.inner.len() >= MAX_INNER || self.inner.contains_key(&(parent, number)) {
            return;
        }
        let new = NewChannel { parent: Some(carrier.id.clone()), ..NewChannel::to(ChannelKind::Ssh, target) };
        let id = self.insert(new, now);
        self.inner.insert((parent, number), id);
        self.note(id, Side::Guest, &Message::Accepted.into()).expect("a new byte stream can be accepted");
    }

    pub fn close_inner(&mut self, parent: ChannelId, number: u32, bytes_in: u64, bytes_out: u64, claimed: Close) {
        let Some(id) = self.inner.remove(&(parent, number)) else { return };
        if let Some(entry) = self.open.get_mut(&id) {
            entry.channel.bytes_in = bytes_in;
            entry.channel.bytes_out = bytes_out;
        }
        // It passes as a frame would, which cuts its detail and keeps it from blaming the host.
        let frame = Close::new(claimed.reason, claimed.by).because(claimed.detail).into();
        if let Ok(Some(close)) = self.note(id, Side::Guest, &frame) {
            self.close(id, close);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: SystemTime = SystemTime::UNIX_EPOCH;

    #[test]
    fn the_guest_cannot_crowd_out_clients_and_a_place_is_free_once_released() {
        let mut channels = Channels::new(1, ChannelLimits { client: 1, egress: 1 });
        let mut open = |kind| channels.open(NewChannel::of(kind), NOW).map_err(|refusal| refusal.code());
        let first = open(ChannelKind::Egress).unwrap();
        assert_eq!(open(ChannelKind::Egress), Err(Code::LimitReached));
        assert!(open(ChannelKind::Exec).is_ok());
        channels.close(first, Close::new(CloseReason::Finished, Side::Guest));
        assert!(channels.open(NewChannel::of(ChannelKind::Egress), NOW).is_err());
        channels.release(first);
        assert!(channels.open(NewChannel::of(ChannelKind::Egress), NOW).is_ok());
    }

    #[test]
    fn forwarded_connections_cannot_keep_an_exec_out() {
        let mut channels = Channels::new(1, ChannelLimits { client: 64, egress: 1 });
        let mut opened = |kind| (0..100).filter(|_| channels.open(NewChannel::of(kind), NOW).is_ok()).count();
        assert_eq!((opened(ChannelKind::Forward), opened(ChannelKind::Exec)), (64, 2));
    }

    #[test]
    fn channels_inside_an_ssh_connection_close_with_it() {
        let mut channels = Channels::new(1, ChannelLimits::for_descriptors(1024));
        let connection = channels.open(NewChannel::of(ChannelKind::Ssh), NOW).unwrap();
        channels.open_inner(connection, 0, "shell", NOW);
        assert_eq!(channels.list()[1].parent.as_deref(), Some("1.1"));
        channels.close(connection, Close::new(CloseReason::Disconnected, Side::Client));
        assert!(channels.is_empty());
    }
}
