//! An outbound connection of a sandbox that has secrets.
//!
//! If it opens TLS to a secret's host, the helper goes between its two ends. Any other is relayed as it is, and what
//! that does to a secret is recorded.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use berth_model::{ChannelKind, Close, CloseReason, Result, Side};
use berth_protocol::{Frame, MAX_DETAIL, clip};
use berth_runtime::fd::Fd;
use berth_runtime::link::{FrameReader, Link};
use berth_runtime::relay::close_cleanly;
use berth_secrets::{Greeting, Job, Lookout, Outcome, Report, Target};
use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::task::JoinHandle;
use tracing::{debug, info};

use super::service::Secrets;
use crate::guest::Guest;
use crate::machine::Machine;
use crate::relay::relay_socket;
use crate::rules::NewChannel;
use crate::shared::{OpenChannel, Shared};

/// The first byte of a TLS connection.
const HANDSHAKE: u8 = 22;
const MAX_GREETING_FRAMES: usize = 256;
const MAX_NAME: usize = 253;

pub struct Interception<'a, M> {
    pub guest: &'a Guest<M>,
    pub secrets: &'a Secrets,
    pub channel: &'a OpenChannel,
    pub to: SocketAddr,
    /// Those that the keeper has resolved to that address.
    pub names: Vec<String>,
}

/// Records what becomes of secrets on one connection.
struct Reporter {
    shared: Shared,
    to: SocketAddr,
    name: Option<String>,
}

/// Dropping it ends the job. What the helper has reported until then is still recorded.
struct Serving {
    link: Fd,
    reports: JoinHandle<()>,
}

impl<M: Machine> Interception<'_, M> {
    pub async fn relay(&self, link: &mut Link, server: Fd) -> Close {
        let relayed = self.try_relay(link, server).await;
        relayed.unwrap_or_else(|error| Close::new(CloseReason::Reset, Side::Host).because(error))
    }

    async fn try_relay(&self, link: &mut Link, server: Fd) -> Result<Close> {
        let mut frames = Vec::new();
        let greeting = tokio::select! {
            biased;
            greeting = self.read_greeting(&mut link.reader, &mut frames) => greeting?,
            // A server that speaks first does not speak TLS.
            _ = server.when(Interest::READABLE, |_| Ok(())) => Greeting::NotTls,
        };
        link.reader.put_back(frames).map_err(io::Error::other)?;
        let Greeting::Tls { name, speaks_http } = greeting else { return self.relay_plain(link, server).await };
        match self.name_to_pose_as(name, speaks_http) {
            Some(name) => self.relay_through_helper(link, server, name).await,
            None => Ok(relay_socket(self.guest, self.channel, link, server, None).await),
        }
    }

    /// What it takes from the guest is left in `frames`.
    async fn read_greeting(&self, guest: &mut FrameReader, frames: &mut Vec<Frame>) -> Result<Greeting> {
        let mut job = None;
        while frames.len() < MAX_GREETING_FRAMES {
            // The relay meets the same failure, and tells whose it is.
            let Ok(frame) = guest.next().await else { break };
            frames.push(frame.clone());
            let Frame::Output(_, piece) = frame else { break };
            let job = match &mut job {
                Some(job) => job,
                None if piece.first() == Some(&HANDSHAKE) => job.insert(self.secrets.begin(Job::Inspect, &[]).await?),
                None => break,
            };
            job.send(Frame::Input(piece)).await.map_err(io::Error::other)?;
            match berth_secrets::receive(&mut job.reader).await? {
                Some(Greeting::Incomplete) => {}
                Some(greeting) => return Ok(greeting),
                None => return Err(io::Error::other("the helper for secrets has ended").into()),
            }
        }
        Ok(Greeting::NotTls)
    }

    /// `asked` is the name in the guest's greeting. If TLS is left alone though a secret was meant, that is recorded.
    fn name_to_pose_as(&self, asked: Option<String>, speaks_http: bool) -> Option<String> {
        let (all, port) = (self.secrets.list(), self.to.port());
        let Some(name) = asked else {
            let meant = all.iter().filter(|secret| self.names.iter().any(|name| secret.is_for(name, port)));
            let reporter = self.reporter(self.names.last());
            meant.for_each(|secret| reporter.withheld(&secret.name, "the connection names no host in TLS"));
            return None;
        };
        let why = if !all.iter().any(|secret| secret.is_for(&name, port)) {
            "it is not for this port"
        } else if !self.names.contains(&name) {
            "the address did not come from resolving the name"
        } else if !speaks_http {
            "the connection is not for HTTP"
        } else {
            return Some(name);
        };
        let reporter = self.reporter(Some(&name));
        all.iter().filter(|secret| secret.names_host(&name)).for_each(|secret| reporter.withheld(&secret.name, why));
        None
    }

    fn reporter(&self, name: Option<&String>) -> Reporter {
        Reporter { shared: self.guest.shared.clone(), to: self.to, name: name.map(|name| clip(name, MAX_NAME).into()) }
    }

    async fn relay_plain(&self, link: &mut Link, server: Fd) -> Result<Close> {
        let lookout = Mutex::new(Lookout::new(&self.secrets.list()).map_err(io::Error::other)?);
        let reporter = self.reporter(self.names.last());
        let watch = |data: &[u8]| {
            for secret in lookout.lock().see(data) {
                reporter.withheld(&secret, "its placeholder was sent without TLS");
            }
        };
        Ok(relay_socket(self.guest, self.channel, link, server, Some(&watch)).await)
    }

    async fn relay_through_helper(&self, link: &mut Link, server: Fd, name: String) -> Result<Close> {
        let (near, far) = UnixStream::pair()?;
        // From here on, TLS shows a stream that was cut.
        close_cleanly(&server);
        let mut job = self.secrets.begin(Job::Serve, &[far.as_fd(), server.as_fd()]).await?;
        drop((far, server));
        let reporter = self.reporter(Some(&name));
        berth_secrets::send(&mut job.writer, &Target { name, port: self.to.port() }).await?;
        let mut serving = Serving { link: job.reader.socket().clone(), reports: tokio::spawn(reporter.listen(job)) };
        let close = relay_socket(self.guest, self.channel, link, Fd::new(near)?, None).await;
        // The helper may still have something for the server.
        if close.reason == CloseReason::Finished {
            (&mut serving.reports).await.map_err(io::Error::other)?;
        }
        Ok(close)
    }
}

impl Reporter {
    async fn listen(self, mut job: Link) {
        loop {
            match berth_secrets::receive::<Result<Report, String>>(&mut job.reader).await {
                Ok(Some(Ok(Report { secret, outcome: Outcome::Used }))) => {
                    self.record(
                        &secret,
                        Close::new(CloseReason::Finished, Side::Host).because("it was put into a request"),
                    );
                }
                Ok(Some(Ok(Report { secret, outcome: Outcome::Withheld(why) }))) => self.withheld(&secret, &why),
                Ok(Some(Err(why))) => {
                    info!(name = self.name, why = clip(&why, MAX_DETAIL), "a secret's connection has failed")
                }
                Ok(None) => return,
                Err(error) => return info!(name = self.name, %error, "a secret's connection has lost its helper"),
            }
        }
    }

    fn withheld(&self, secret: &str, why: &str) {
        self.record(secret, Close::new(CloseReason::Denied, Side::Host).because(why));
    }

    fn record(&self, secret: &str, close: Close) {
        let new = NewChannel {
            name: self.name.clone(),
            rule: Some(format!("--secret {}", clip(secret, MAX_NAME))),
            ..NewChannel::to(ChannelKind::Egress, &self.to.to_string())
        };
        self.shared.reject_channel(new, close);
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        if let Err(error) = self.link.shut_write() {
            debug!(%error, "a job of the helper's had ended already");
        }
    }
}
