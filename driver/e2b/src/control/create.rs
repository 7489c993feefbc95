//! Makes a sandbox.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use berth_client::image::{Silent, Source};
use berth_client::{
    Changes, Creation, Engine, Expiry, Name, OnExpire, Options, Policy, Pull, check_options, random, resolve_engine,
};

use serde::Deserialize;
use serde_json::Value;
use tracing::warn;

use super::describe;
use super::lifetime::{DEFAULT_TIMEOUT, WITHOUT_MEMORY, needs_kvm};
use super::network::{self, Rules, refuse_if_set};
use super::templates::{self, Saved, Template};
use crate::error::{Answer, Failure, Kind, not_honoured};
use crate::facts::{self, Facts, Settings};
use crate::front::Front;
use crate::hosted::{Hosted, TIME_TO_START, ttl};
use crate::request::check_variables;

/// The least for which traffic resumes a sandbox.
const SHORTEST_RESUME: u32 = 300;
const MAX_METADATA: usize = 64 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Option<u32>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    secure: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    network: Option<Rules>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    /// The SDK starts that gateway by itself, with a command.
    #[serde(rename = "mcp")]
    _mcp: Option<Value>,
    iam: Option<Value>,
    volume_mounts: Option<Value>,
    paused_retention_seconds: Option<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

/// A request, checked and in berth's terms.
struct Plan {
    id: Name,
    facts: Facts,
    timeout: u32,
    policy: Policy,
    env: BTreeMap<String, String>,
    cpus: Option<u8>,
    memory: Option<u64>,
}

/// E2B's ids have only lower-case letters and digits.
fn id_of(digits: &str) -> Name {
    format!("i{digits}").parse().expect("letters and digits are a name")
}

pub fn random_id() -> Name {
    id_of(&random::hex::<10>())
}

/// With a key, it is the same at each try, and still nobody else can work it out.
pub fn new_id(front: &Front, headers: &HeaderMap, body: &[u8]) -> Name {
    match headers.get("idempotency-key").filter(|key| !key.is_empty()) {
        Some(key) => id_of(&front.secret_for(&[key.as_bytes(), body].join(&0))[..20]),
        None => random_id(),
    }
}

impl NewSandbox {
    fn on_expire(&self) -> OnExpire {
        match (self.auto_pause, self.auto_pause_memory) {
            (Some(true), Some(false)) => OnExpire::Stop,
            (Some(true), _) => OnExpire::Suspend,
            _ => OnExpire::Remove,
        }
    }

    fn plan(self, front: &Front, id: Name) -> Answer<Plan> {
        refuse_if_set("iam", self.iam.as_ref())?;
        refuse_if_set("volumeMounts", self.volume_mounts.as_ref())?;
        refuse_if_set("pausedRetentionSeconds", self.paused_retention_seconds.as_ref())?;
        let (timeout, on_expire) = (self.timeout.unwrap_or(DEFAULT_TIMEOUT), self.on_expire());
        let auto_resume = self.auto_resume.is_some_and(|auto_resume| auto_resume.enabled);
        if auto_resume && on_expire == OnExpire::Stop {
            return Err(not_honoured("autoResume", "it needs a pause that keeps the memory"));
        }
        let rules = self.network.unwrap_or_default();
        let settings = Settings {
            secure: self.secure.unwrap_or(true),
            on_timeout: on_expire,
            public_traffic: rules.allow_public_traffic.unwrap_or(true),
            auto_resume: auto_resume.then_some(timeout.max(SHORTEST_RESUME)),
            mask_request_host: rules.checked_mask()?,
            egress: rules.egress(self.internet)?,
        };
        let (metadata, env) = (self.metadata.unwrap_or_default(), self.env_vars.unwrap_or_default());
        check_variables(&env)?;
        if metadata.iter().map(|(key, value)| key.len() + value.len() + 32).sum::<usize>() > MAX_METADATA {
            return Err(Kind::Invalid.because("the metadata exceeds the limit of 64 KiB; put it in a file"));
        }
        Ok(Plan {
            id,
            timeout,
            policy: network::policy(&settings.egress, &front.client().settings().net)?,
            facts: Facts { template: self.template.unwrap_or(templates::BASE.into()), metadata, settings },
            env,
            cpus: self.cpu_count,
            memory: self.memory_mb.map(|mib| u64::from(mib) << 20),
        })
    }
}

impl Plan {
    /// On top of the operator's defaults, or of a snapshot's options.
    fn apply(&self, options: &mut Options) {
        self.facts.write(&mut options.labels);
        options.labels.insert(facts::UNFINISHED.into(), String::new());
        let action = self.facts.settings.on_timeout;
        options.expiry = Expiry { ttl: Some(ttl(self.timeout) + TIME_TO_START), idle: None, action };
        options.network = self.policy.network.clone();
        options.deny = self.policy.deny.clone();
        options.env.extend(self.env.clone());
        options.cpus = self.cpus.unwrap_or(options.cpus);
        options.memory = self.memory.unwrap_or(options.memory);
    }

    fn checked(&self, front: &Front, mut options: Options) -> Answer<Options> {
        let client = front.client();
        self.apply(&mut options);
        if options.expiry.action == OnExpire::Suspend {
            let engine: Engine = resolve_engine(client.host(), options.engine)?.0;
            needs_kvm(Some(engine), "autoPause", WITHOUT_MEMORY)?;
        }
        check_options(&options)?;
        // A copy publishes no port.
        front.gate.permits.check_options(client, &Options { ports: Vec::new(), ..options.clone() })?;
        Ok(options)
    }

    async fn boot(&self, front: &Front, source: &Source, pull: Pull) -> Answer<()> {
        let client = front.client();
        let options = self.checked(front, Options { name: Some(self.id.clone()), ..client.options() })?;
        let _place = front.gate.admission.admit(&self.id, options.shape())?;
        let image = client.image_for(&options, source, pull, &Silent).map_err(|error| {
            let (Failure { kind, message }, id) = (error.into(), &self.facts.template);
            kind.because(format!(
                "the template {id:?} is the image {source}, unless e2b_templates names another: {message}"
            ))
        })?;
        let creation = Creation { origin: Some(self.id.to_string()), refuses_links: true };
        client.create_with(&image, options, &creation).await?;
        Ok(())
    }

    async fn restore(&self, front: &Front, saved: Saved) -> Answer<()> {
        let client = front.client();
        front.gate.permits.check_saved_secrets(client, &saved.spec)?;
        let before = if saved.disk_only { saved.spec.at_next_boot() } else { saved.spec }.options;
        let options = self.checked(front, before.clone())?;
        if !saved.disk_only && options.shape() != before.shape() {
            return Err(not_honoured("cpuCount` or `memoryMB", "a snapshot with memory keeps those that it had"));
        }
        let _place = front.gate.admission.admit(&self.id, options.shape())?;
        client.restore_with(&saved.name, &self.id, &|options| self.apply(options)).await?;
        Ok(())
    }

    /// Sets up the account, and starts the timeout, unless an earlier try has.
    async fn finish(&self, front: &Front) -> Answer<Hosted> {
        let client = front.client();
        let mut hosted = Hosted::find(client, &self.id.to_string())?;
        if !hosted.options.labels.contains_key(facts::UNFINISHED) {
            return Ok(hosted);
        }
        let _place = front.gate.admission.admit_again(&self.id).await?;
        hosted.sandbox = client.start(&self.id).await?;
        if !hosted.options.labels.contains_key(facts::HOME) {
            hosted.set_up_account().await?;
        }
        let labels = [(facts::HOME.into(), hosted.account(None).await?.home)].into();
        let unlabel = vec![facts::UNFINISHED.into()];
        client.update(&self.id, Changes { labels, unlabel, ..hosted.timeout(self.timeout) }).await?;
        Ok(hosted)
    }
}

pub async fn create(front: &Front, new: NewSandbox, id: Name) -> Answer<Response> {
    let client = front.client();
    let plan = new.plan(front, id)?;
    let _turn = front.turns.take(&plan.id.to_string()).await;
    let is_new = client.open(&plan.id).is_err();
    if is_new {
        match templates::find(client, &front.gate.permits, &plan.facts.template)? {
            Template::Image { source, pull } => plan.boot(front, &source, pull).await?,
            Template::Snapshot(saved) => plan.restore(front, *saved).await?,
        }
    }

    let finished = plan.finish(front).await;
    if finished.is_err()
        && is_new
        && let Err(error) = client.remove(&plan.id, true).await
    {
        warn!(%error, "cannot remove a sandbox that could not be set up");
    }
    Ok((StatusCode::CREATED, Json(describe::connection(front, &finished?))).into_response())
}
