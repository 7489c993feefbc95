//! Makes a guest whose machine runs into one sandbox.

use std::fmt::Display;
use std::time::{Duration, SystemTime};

use berth_model::{Capability, Code, DiskKind, Error, Result, Spec};
use berth_protocol::shares::entry_name;
use berth_protocol::{Extra, Hello, Question, Setup, ShareMount};
use berth_runtime::link::{Link, LinkError};
use berth_store::{SandboxFolder, random};
use tracing::{info, warn};

use super::launch::Origin;
use super::template::Template;
use super::upload::upload;
use crate::agent::Agent;
use crate::machine::Machine;
use crate::shared::Shared;
use crate::{egress, pod};

/// Generous, because a slow host is not a dead guest, and a dead guest says so by itself.
const BOOT_TIMEOUT: Duration = Duration::from_secs(180);
const QUOTED_LINES: usize = 3;

pub struct Booting<'a, M> {
    pub shared: &'a Shared,
    pub machine: &'a M,
    pub agent: &'a Agent,
    pub folder: &'a SandboxFolder,
    pub spec: &'a Spec,
    pub origin: Origin,
    pub uses_hosts_resolvers: bool,
}

pub fn boot_failure(machine: &impl Machine, why: impl Display) -> Error {
    let lines = machine.console_tail();
    let quote = if lines.is_empty() {
        "its console is empty".into()
    } else {
        format!("its console ends: {}", lines[lines.len().saturating_sub(QUOTED_LINES)..].join(" | "))
    };
    let remedy = if lines.iter().any(|line| line.contains("mounting ext4")) {
        "its disk may be damaged, so run e2fsck on `disk` in its folder, or delete that file for a blank one"
    } else {
        "check --kernel and --memory, or run `berth doctor`"
    };
    Error::new(Code::BootFailed, format!("the guest did not boot: {why}; {remedy} ({quote})"))
}

impl<M: Machine> Booting<'_, M> {
    /// Waits for the agent to announce itself. After this, the control link must be served.
    pub async fn greet(&self, link: &mut Link) -> Result {
        let hello = self.in_time(read_hello(link)).await?;
        if let Origin::Cold(Some(template)) = &self.origin {
            self.save_template(template).await?;
        }
        let agreed = hello.protocol.agree();
        info!(version = agreed.version, capabilities = ?agreed.capabilities, "the agent has connected");
        link.writer.set_version(agreed.version);
        // A snapshot's agent may be older than its keeper, and then clients must not count on what it lacks.
        for name in Capability::OF_BOTH.into_iter().filter(|needed| !agreed.has(*needed)).map(Capability::name) {
            self.shared.journal(|journal| journal.status.protocol.capabilities.retain(|offered| offered != name));
        }
        self.agent.agree(agreed).await;
        let restored = matches!(self.origin, Origin::Snapshot).then_some(&hello.processes[..]);
        self.shared.update(|rules| rules.agent_connected(restored));
        Ok(())
    }

    /// Gives the guest its name, time, environment and files.
    pub async fn set_up(&self) -> Result {
        self.in_time(async {
            // A restored guest has its extras and its uploads already.
            let is_fresh = !matches!(self.origin, Origin::Snapshot);
            let mut extras = extras(self.spec);
            extras.extend(self.search_domains().into_iter().map(Extra::SearchDomain));
            if let Some(pod) = &self.spec.options.pod {
                extras.extend(pod::extras(pod)?);
            }
            if is_fresh && !extras.is_empty() {
                self.agent.ask(Question::Prepare(extras)).await?;
            }
            self.agent.ask(Question::Setup(Box::new(setup(self.spec)))).await?;
            if is_fresh {
                for (source, destination) in &self.spec.options.uploads {
                    upload(self.machine, source, destination).await?;
                }
            }
            Ok(())
        })
        .await
    }

    fn search_domains(&self) -> Vec<String> {
        let options = &self.spec.options;
        let mut domains = options.dns_search.clone();
        if domains.is_empty() && self.uses_hosts_resolvers {
            domains = egress::search_domains();
            // Every name exists in a domain that is left to a proxy, so a search would end there.
            domains.retain(|domain| !options.proxy.as_ref().is_some_and(|proxy| proxy.resolves(domain)));
        }
        // To Docker and to systemd, a dot is no domain.
        domains.retain(|domain| domain != ".");
        domains
    }

    async fn in_time<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        match tokio::time::timeout(BOOT_TIMEOUT, step).await {
            Ok(result) => result,
            Err(_) => Err(boot_failure(self.machine, format!("it was not ready after {} s", BOOT_TIMEOUT.as_secs()))),
        }
    }

    async fn save_template(&self, template: &Template) -> Result {
        self.machine.set_paused(true).await?;
        match template.save(self.machine, &self.folder.disk()).await {
            Ok(()) => info!("saved a template"),
            // A template only saves time, so a sandbox boots all the same if there is no room for one.
            Err(error) => warn!(%error, "cannot save a template"),
        }
        self.machine.show_volumes().await?;
        self.machine.set_paused(false).await
    }
}

async fn read_hello(link: &mut Link) -> Result<Hello> {
    let hello = match link.next().await {
        Ok(frame) => Hello::parse(frame),
        Err(LinkError::Frame(error)) => Err(error),
        // The machine has died, and will say why.
        Err(LinkError::Ended | LinkError::Io(_)) => std::future::pending().await,
    };
    hello.map_err(|error| {
        Error::new(Code::ProtocolError, format!("the guest's agent cannot be understood: {error}; boot it afresh"))
    })
}

fn setup(spec: &Spec) -> Setup {
    let options = spec.options.clone();
    let mut shares = Vec::new();
    for (index, volume) in options.volumes.into_iter().enumerate() {
        let target = volume.target().display().to_string();
        shares.push(ShareMount { tag: entry_name(index), target, read_only: volume.read_only });
    }

    Setup {
        hostname: options.hostname.unwrap_or(spec.name.to_string()),
        since_epoch: SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO),
        entropy: random::bytes(),
        env: options.env,
        workdir: options.workdir,
        user: options.user,
        shares,
        fixtures: options.fixtures,
    }
}

fn extras(spec: &Spec) -> Vec<Extra> {
    let options = &spec.options;
    let target =
        |guest: &str| std::path::Path::new(guest).components().collect::<std::path::PathBuf>().display().to_string();
    let mut extras = Vec::new();
    for volume in &options.named_volumes {
        extras.push(Extra::Volume { target: target(&volume.guest), read_only: volume.read_only });
    }
    for tmpfs in &options.tmpfs {
        extras.push(Extra::Tmpfs { target: target(&tmpfs.guest), options: tmpfs.options.clone() });
    }
    extras.extend(options.shm_size.map(Extra::ShmSize));
    extras.extend(options.limits.iter().copied().map(Extra::from));
    extras.extend(options.read_only.then_some(Extra::ReadOnlyRoot));
    extras.extend(options.main_is_init().then_some(Extra::MainIsInit));

    extras.extend(options.cpu_quota.map(Extra::CpuQuota));
    extras.extend((spec.disk_kind == DiskKind::Grown).then_some(Extra::GrowDisk));
    extras
}
