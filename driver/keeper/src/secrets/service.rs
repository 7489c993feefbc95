//! Keeps the helper and the guest in step with a sandbox's secrets and authorities.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use berth_model::{Capability, Code, Error, Options, Result, Secret, SecretValue, at};
use berth_protocol::{Question, Trust};
use berth_runtime::link::Link;
use berth_secrets::{Authority, Config, Job};
use berth_store::{AtomicWrite, SandboxFolder, files};
use bstr::ByteVec;
use tokio::sync::{Mutex, watch};
use tracing::warn;

use super::helper::Helper;
use crate::agent::Agent;

/// What the helper gets for a step that waits for nobody else.
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Secrets {
    folder: SandboxFolder,
    agent: Agent,
    /// Without their values.
    list: watch::Sender<Arc<[Secret]>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Who may vouch for the hosts beside the system's authorities.
    trusted: String,
    helper: Option<Helper>,
}

fn helper_failed(error: impl std::fmt::Display) -> Error {
    Error::new(Code::SystemError, format!("the helper for secrets has failed: {error}"))
}

fn needs_trust(options: &Options) -> bool {
    !options.secrets.is_empty() || !options.authorities.is_empty()
}

impl Secrets {
    pub fn new(folder: SandboxFolder, agent: Agent) -> Self {
        Self { folder, agent, list: watch::Sender::default(), state: Mutex::default() }
    }

    pub fn list(&self) -> Arc<[Secret]> {
        self.list.borrow().clone()
    }

    /// Returns once every later request gets the values that are stored now.
    pub async fn configure(&self, options: &Options) -> Result {
        let mut state = self.state.lock().await;
        let bare = |secret: &Secret| Secret { value: SecretValue::default(), ..secret.clone() };
        self.list.send_replace(options.secrets.iter().map(bare).collect());
        state.trusted = [options.authorities.as_str(), &options.secret_authorities].concat();
        if options.secrets.is_empty() {
            state.helper = None;
            return Ok(());
        }
        self.configure_helper(&mut state).await
    }

    /// After a failure there is no helper, and so none with values that are out of date.
    async fn configure_helper(&self, state: &mut State) -> Result {
        let running = state.helper.take().and_then(|mut helper| (!helper.has_ended()).then_some(helper));
        let mut helper = running.map_or_else(Helper::start, Ok).map_err(helper_failed)?;
        let trusted = state.trusted.clone();
        let config = Config { secrets: self.with_values()?, trusted, authority_key: self.authority_key()? };
        let configured = tokio::time::timeout(HELPER_TIMEOUT, helper.configure(&config)).await;
        configured.map_err(helper_failed)?.map_err(helper_failed)?;
        state.helper = Some(helper);
        Ok(())
    }

    fn with_values(&self) -> Result<Vec<Secret>> {
        let mut secrets = self.list().to_vec();
        self.folder.fill_secrets(&mut secrets)?;
        match secrets.iter().find(|secret| secret.value.is_empty()) {
            Some(Secret { name, .. }) => Err(Error::new(
                Code::Damaged,
                format!("the value of the secret {name} is lost; give it again with `berth update --secret {name}`"),
            )),
            None => Ok(secrets),
        }
    }

    /// It is made when it is first needed.
    fn authority_key(&self) -> Result<Vec<u8>> {
        let path = self.folder.authority_key();
        // A power cut may leave it empty, but then no process is left that trusts it.
        if let Some(key) = files::read(&path)?.filter(|key| Authority::from_key(key).is_ok()) {
            return Ok(key);
        }
        let key = Authority::new_key().map_err(helper_failed)?;
        AtomicWrite::to(&path).synced(false).write(&key).map_err(at(&path))?;
        Ok(key)
    }

    /// A secret may have been given to a suspended guest of an older berth. That must show before it writes anything.
    pub fn check_guest(&self, options: &Options) -> Result {
        if needs_trust(options) && !self.agent.has(Capability::Secrets) {
            return Err(Error::outdated(self.folder.name(), Capability::Secrets.name()));
        }
        Ok(())
    }

    /// For a guest that has just been set up.
    pub async fn tell_new_guest(&self, options: &Options) -> Result {
        if needs_trust(options) { self.tell_guest(options).await } else { Ok(()) }
    }

    /// Gives the processes that start from now on the placeholders and the authorities.
    pub async fn tell_guest(&self, options: &Options) -> Result {
        let mut authorities = options.authorities.clone();
        if !options.secrets.is_empty() {
            let own = Authority::from_key(&self.authority_key()?).and_then(|authority| authority.certificate_pem());
            authorities += &own.map_err(helper_failed)?;
        }
        let placeholders = options.secrets.iter().map(|secret| (secret.name.clone(), secret.placeholder.clone()));
        // With the standard library's conversion, these 200 KB would be a thirtieth of a start.
        let system_authorities = berth_secrets::system_authorities()?.into_string_lossy();
        let trust = Trust { authorities, system_authorities, placeholders: placeholders.collect() };
        self.agent.ask_within(HELPER_TIMEOUT, Question::Trust(trust)).await?;
        Ok(())
    }

    /// A helper that has died is replaced first.
    pub(super) async fn begin(&self, job: Job, sockets: &[BorrowedFd<'_>]) -> Result<Link> {
        let mut state = self.state.lock().await;
        if !self.list().is_empty() && state.helper.as_mut().is_none_or(Helper::has_ended) {
            warn!("the helper for secrets is gone, so another is started");
            self.configure_helper(&mut state).await?;
        }
        let helper = state.helper.as_ref().ok_or_else(|| helper_failed("the last secret has been removed"))?;
        let begun = tokio::time::timeout(HELPER_TIMEOUT, helper.begin(job, sockets)).await;
        begun.map_err(helper_failed)?.map_err(helper_failed)
    }
}
