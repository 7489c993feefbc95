//! The SSH server. One channel from the host carries one SSH connection.

mod handler;
mod session;
pub mod sftp;
mod tunnel;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use berth_protocol::channel::{Close, CloseReason, Side, clip};
use berth_protocol::control::Notice;
use berth_protocol::frame::{Frame, FrameError};
use berth_protocol::message::{Message, Refusal, Stream};
use berth_runtime::link::Link;
use bytes::BytesMut;
use russh::keys::PrivateKey;
use russh::keys::ssh_key::private::Ed25519Keypair;
use russh::server::{Config, run_stream};
use russh::{MethodKind, MethodSet};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;

use crate::Agent;

const BUFFER: usize = 128 << 10;

/// What the tasks of one connection share.
pub struct Connection {
    agent: Arc<Agent>,
    /// The keeper's id of the channel that carries it.
    id: u64,
    channels_opened: AtomicU32,
    ended: watch::Sender<bool>,
}

impl Connection {
    async fn ended(&self) {
        let _ = self.ended.subscribe().wait_for(|ended| *ended).await;
    }

    /// Tells the keeper of a channel inside this connection.
    fn record(self: &Arc<Self>, target: &str) -> Record {
        let inner = self.channels_opened.fetch_add(1, Relaxed);
        self.agent.outbox.notify(Notice::SshOpened { parent: self.id, inner, target: clip(target, 200).into() });
        Record { connection: self.clone(), inner, bytes_in: 0.into(), bytes_out: 0.into() }
    }
}

struct Record {
    connection: Arc<Connection>,
    inner: u32,
    bytes_in: AtomicU64,
    bytes_out: AtomicU64,
}

impl Record {
    fn close(self, close: Close) {
        let (bytes_in, bytes_out) = (self.bytes_in.into_inner(), self.bytes_out.into_inner());
        let notice = Notice::SshClosed { parent: self.connection.id, inner: self.inner, bytes_in, bytes_out, close };
        self.connection.agent.outbox.notify(notice);
    }
}

pub async fn serve(
    agent: &Arc<Agent>,
    link: &mut Link,
    id: u64,
    host_seed: [u8; 32],
    authorized: [u8; 32],
) -> Result<(), Refusal> {
    let mut config = Config::default();
    config.keys = vec![PrivateKey::from(Ed25519Keypair::from_seed(&host_seed))];
    config.methods = MethodSet::from(&[MethodKind::PublicKey][..]);
    (config.auth_rejection_time, config.inactivity_timeout) = (Duration::ZERO, None);
    // A client's key agent may offer many keys first.
    config.max_auth_attempts = 64;
    link.send(Message::Accepted).await.map_err(Refusal::other)?;
    let connection =
        Arc::new(Connection { agent: agent.clone(), id, channels_opened: 0.into(), ended: watch::Sender::new(false) });
    let (near, far) = tokio::io::duplex(BUFFER);
    let (mut from_server, mut to_server) = tokio::io::split(near);
    let handler = handler::Handler::new(connection.clone(), authorized);
    let server = tokio::spawn(async move { run_stream(Arc::new(config), far, handler).await?.await });

    let Link { reader, writer } = link;
    // The server reads nothing while it waits to write, so the two directions must not wait for each other.
    let inward = async {
        loop {
            match reader.next().await {
                Ok(Frame::Input(data)) => _ = to_server.write_all(&data).await,
                Ok(Frame::Message(Message::InputEnd)) => _ = to_server.shutdown().await,
                Ok(Frame::Close(close)) => return close,
                Ok(_) => return Close::violation(Side::Client, FrameError::Unexpected),
                Err(error) => return error.blame(Side::Client),
            }
        }
    };
    let outward = async {
        loop {
            let mut data = BytesMut::with_capacity(BUFFER);
            if !from_server.read_buf(&mut data).await.is_ok_and(|count| count > 0) {
                break;
            }
            if let Err(error) = writer.send(Frame::Output(Stream::Stdout, data.freeze())).await {
                return error.blame(Side::Client);
            }
        }
        match server.await {
            Ok(Ok(())) => Close::new(CloseReason::Finished, Side::Client),
            Ok(Err(russh::Error::IO(_) | russh::Error::Disconnect)) => {
                Close::new(CloseReason::Disconnected, Side::Client)
            }
            Ok(Err(error)) => Close::violation(Side::Client, error),
            Err(panic) => Close::violation(Side::Guest, panic),
        }
    };
    let close = tokio::select! {
        close = pin!(outward) => close,
        close = pin!(inward) => close,
    };
    connection.ended.send_replace(true);
    // The channels inside report their ends first.
    tokio::task::yield_now().await;
    let _ = link.send(close).await;
    Ok(())
}
