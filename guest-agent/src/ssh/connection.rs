//! What the tasks of one SSH connection share, and what they tell the keeper.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use berth_protocol::{Close, Notice, clip};
use tokio::sync::watch;

use crate::agent::Agent;

pub struct Connection {
    pub agent: Arc<Agent>,
    /// The keeper's id of the channel that carries it.
    pub id: u64,
    channels_opened: AtomicU32,
    ended: watch::Sender<bool>,
}

impl Connection {
    pub fn new(agent: Arc<Agent>, id: u64) -> Self {
        Self { agent, id, channels_opened: 0.into(), ended: watch::Sender::new(false) }
    }

    pub fn end(&self) {
        self.ended.send_replace(true);
    }

    pub async fn ended(&self) {
        // The sender lives as long as `self`, so the wait cannot fail.
        let _ = self.ended.subscribe().wait_for(|ended| *ended).await;
    }

    /// Tells the keeper of a channel inside this connection.
    pub fn record(self: &Arc<Self>, target: &str) -> Record {
        let inner = self.channels_opened.fetch_add(1, Relaxed);
        self.agent.outbox.notify(Notice::SshOpened { parent: self.id, inner, target: clip(target, 200).into() });
        Record { connection: self.clone(), inner, bytes_in: 0.into(), bytes_out: 0.into() }
    }
}

/// One channel inside a connection, as the keeper hears of it.
pub struct Record {
    pub connection: Arc<Connection>,
    inner: u32,
    pub bytes_in: AtomicU64,
    pub bytes_out: AtomicU64,
}

impl Record {
    pub fn close(self, close: Close) {
        let (bytes_in, bytes_out) = (self.bytes_in.into_inner(), self.bytes_out.into_inner());
        let notice = Notice::SshClosed { parent: self.connection.id, inner: self.inner, bytes_in, bytes_out, close };
        self.connection.agent.outbox.notify(notice);
    }
}
