//! One of E2B's sandboxes: finding it, its state, and waking it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::http::HeaderMap;
use berth_client::{Changes, Client, Name, OnExpire, Options, Sandbox, SandboxInfo, State, text};
use berth_serving::is_same_secret;
use tracing::warn;

use crate::error::{Answer, gone};
use crate::facts::Facts;
use crate::front::Front;

pub const ACCESS_TOKEN: &str = "x-access-token";
pub const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
/// A timeout counts from the answer. Until then this much more applies, in case the server dies.
pub const TIME_TO_START: Duration = Duration::from_secs(600);
/// What a sandbox whose time is up gets to finish its pause, before it is described as it is.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Hosted {
    pub sandbox: Sandbox,
    pub options: Options,
    pub facts: Facts,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Memory {
    Kept,
    Discarded,
}

impl From<Option<bool>> for Memory {
    fn from(is_kept: Option<bool>) -> Self {
        if is_kept == Some(false) { Self::Discarded } else { Self::Kept }
    }
}

pub fn is_paused(info: &SandboxInfo) -> bool {
    info.state.has_ended() || info.state == State::Paused
}

fn is_due(expires_at: Option<&String>) -> bool {
    expires_at.is_some_and(|deadline| *deadline <= text::timestamp(SystemTime::now()))
}

/// A `--ttl` that counts from now. To berth, one of zero is none.
pub fn ttl(seconds: u32) -> Duration {
    Duration::from_secs(seconds.into()).max(Duration::from_millis(1))
}

/// The keeper looks at the time only now and then. No caller sees a sandbox run between its deadline and that look.
pub async fn past_deadline(client: &Client, info: SandboxInfo) -> Answer<SandboxInfo> {
    let is_due = is_due(info.expires_at.as_ref()) && info.state != State::Starting;
    if is_due && info.on_expire == OnExpire::Remove {
        // One that has crashed has no keeper to do so.
        client.prune_sandbox(&info.name).await?;
        return Err(gone("its timeout has passed"));
    }
    if !is_due && info.state != State::Stopping {
        return Ok(info);
    }
    match tokio::time::timeout(PAUSE_TIMEOUT, client.open(&info.name)?.ended()).await {
        Ok(ended) => ended?,
        Err(_) => warn!("sandbox {} is late in pausing", info.name),
    }
    Ok(client.info(&info.name).await?)
}

impl Hosted {
    pub fn find(client: &Client, id: &str) -> Answer<Self> {
        let missing = || gone(format!("{id:?} has been killed, has timed out, or never was"));
        let name: Name = id.parse().map_err(|_| missing())?;
        let opened = client.open(&name).and_then(|sandbox| Ok((sandbox, client.home().sandbox(&name).spec()?)));
        let (sandbox, spec) = match opened {
            Err(berth_client::Error::NoSuchSandbox(_)) => return Err(missing()),
            opened => opened?,
        };
        let facts = Facts::read(&spec.options.labels)?.ok_or_else(missing)?;
        Ok(Self { sandbox, options: spec.options, facts })
    }

    pub fn name(&self) -> &Name {
        self.sandbox.name()
    }

    pub fn has_access_token(&self, front: &Front, headers: &HeaderMap) -> bool {
        let token = front.access_token(self.sandbox.id());
        headers.get(ACCESS_TOKEN).is_some_and(|guess| is_same_secret(&token, guess.as_bytes()))
    }

    pub fn has_traffic_token(&self, front: &Front, headers: &HeaderMap) -> bool {
        let token = front.traffic_token(self.sandbox.id());
        headers.get(TRAFFIC_TOKEN).is_some_and(|guess| is_same_secret(&token, guess.as_bytes()))
    }

    pub async fn info(&self, client: &Client) -> Answer<SandboxInfo> {
        past_deadline(client, client.info(self.name()).await?).await
    }

    /// The changes that have it time out after `seconds` from now.
    pub fn timeout(&self, seconds: u32) -> Changes {
        Changes { ttl: Some(ttl(seconds)), on_expire: Some(self.facts.settings.on_timeout), ..Changes::default() }
    }

    pub async fn set_timeout(&self, client: &Client, seconds: u32) -> Answer<()> {
        Ok(client.update(self.name(), self.timeout(seconds)).await?)
    }

    /// From before a pause until after the next start, its time may run out and must not remove it.
    pub async fn spare(&self, client: &Client, ttl: Option<Duration>) -> Answer<()> {
        let on_expire = (self.facts.settings.on_timeout == OnExpire::Remove).then_some(OnExpire::Stop);
        Ok(client.update(self.name(), Changes { ttl, on_expire, ..Changes::default() }).await?)
    }

    /// Lets one that is paused run for `seconds`. It blocks.
    pub async fn resume(&self, front: &Front, info: &SandboxInfo, seconds: u32, memory: Memory) -> Answer<()> {
        let client = front.client();
        let _place = front.gate.admission.admit_again(self.name()).await?;
        if info.state == State::Paused {
            self.sandbox.resume().await?;
            return self.set_timeout(client, seconds).await;
        }
        self.spare(client, Some(ttl(seconds) + TIME_TO_START)).await?;
        if memory == Memory::Discarded {
            client.stop(self.name(), Duration::ZERO).await?;
        }
        client.start(self.name()).await?;
        self.set_timeout(client, seconds).await
    }

    /// For traffic to the guest, which wakes a sandbox that was made to be woken so.
    pub async fn running(self, front: &Arc<Front>) -> Answer<Self> {
        let client = front.client();
        let stored = client.home().sandbox(self.name()).status()?;
        if stored.state == State::Running && !is_due(stored.expires_at.as_ref()) {
            return Ok(self);
        }
        let shared = front.clone();
        let wake = async move || Ok(self.wake(&shared).await);
        front.gate.threads.run(wake).await?
    }

    async fn wake(self, front: &Front) -> Answer<Self> {
        let _turn = front.turns.take(self.sandbox.id()).await;
        let info = self.info(front.client()).await?;
        match self.facts.settings.auto_resume {
            _ if !is_paused(&info) => {}
            Some(seconds) if info.suspended => self.resume(front, &info, seconds, Memory::Kept).await?,
            _ => return Err(gone("it is paused; connect to it first")),
        }
        let sandbox = front.client().open(self.name())?;
        if sandbox.id() == self.sandbox.id() { Ok(Self { sandbox, ..self }) } else { Err(gone("it has been killed")) }
    }
}
