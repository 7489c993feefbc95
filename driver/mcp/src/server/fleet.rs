//! The sandboxes that the tools can reach: this server's own, and those that one with the same options has kept.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use berth_client::image::{Digest, Silent};
use berth_client::{
    Client, Code, Creation, Error, Forward, Name, Options, Port, Pull, Result, Sandbox, Transport, random,
};
use parking_lot::Mutex;
use tracing::warn;

use crate::command::McpArgs;

/// Its value stands for the server's options on a sandbox that is to stay, and for one run of it on any other.
const LABEL: &str = "berth.mcp";
const LEASE: Duration = Duration::from_secs(12);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(3);

/// What the operator has fixed.
pub struct Recipe {
    pub arguments: McpArgs,
    pub options: Options,
    pub pull: Pull,
}

impl Recipe {
    /// It covers every option, but for the secrets' values and their random placeholders.
    fn digest(&self) -> String {
        let mut options = self.options.clone();
        options.secrets.iter_mut().for_each(|secret| secret.placeholder.clear());
        Digest::of(format!("{} {options:?}", self.arguments.image).as_bytes()).hex()[..16].into()
    }
}

pub struct Fleet {
    pub client: Client,
    recipe: Recipe,
    kept_label: String,
    passing_label: String,
    /// Makes creations take turns, so that none passes the limit.
    creating: tokio::sync::Mutex<()>,
    /// Makes writes take turns, so that an edit loses no other.
    pub writing: tokio::sync::Mutex<()>,
    /// By the sandbox's id, its generation and its port.
    forwards: Mutex<BTreeMap<(String, u64, u16), Forward>>,
}

impl Fleet {
    pub fn new(client: Client, recipe: Recipe) -> Self {
        Self {
            client,
            kept_label: recipe.digest(),
            passing_label: format!("run-{}", random::hex::<8>()),
            recipe,
            creating: Default::default(),
            writing: Default::default(),
            forwards: Mutex::default(),
        }
    }

    /// Whether it is to stay. `None` if it is not one of these.
    fn is_kept(&self, name: &Name) -> Option<bool> {
        let label = self.client.home().sandbox(name).spec().ok()?.options.labels.remove(LABEL)?;
        (label == self.kept_label || label == self.passing_label).then_some(label == self.kept_label)
    }

    /// Each with whether it is to stay.
    pub fn members(&self) -> Result<Vec<(Name, bool)>> {
        Ok(self.client.names()?.into_iter().filter_map(|name| self.is_kept(&name).map(|kept| (name, kept))).collect())
    }

    pub fn find(&self, name: &str) -> Result<Name> {
        let found = name.parse().ok().filter(|name| self.is_kept(name).is_some());
        found.ok_or_else(|| {
            Error::new(Code::NoSuchSandbox, format!("there is no sandbox {name:?}; list_sandboxes lists them"))
        })
    }

    /// One that has stopped is started.
    pub async fn running(&self, name: &str) -> Result<Sandbox> {
        self.client.start(&self.find(name)?).await
    }

    pub async fn create(&self, name: Option<Name>, keep: bool) -> Result<(Sandbox, bool)> {
        let _turn = self.creating.lock().await;
        let Recipe { arguments, options, pull } = &self.recipe;
        if self.members()?.len() >= arguments.max_sandboxes {
            let why = format!("the limit of {} sandboxes is reached; remove one", arguments.max_sandboxes);
            return Err(Error::new(Code::LimitReached, why));
        }
        let keep = keep || arguments.keep;
        let mut options = Options { name, ..options.clone() };
        options.labels.insert(LABEL.into(), if keep { &self.kept_label } else { &self.passing_label }.clone());
        let (client, for_image, source, pull) = (self.client.clone(), options.clone(), arguments.image.clone(), *pull);
        let image = tokio::task::spawn_blocking(move || client.image_for(&for_image, &source, pull, &Silent));
        let image = image.await.map_err(std::io::Error::other)??;
        // One sandbox may write a share that another's path leads through.
        let creation = Creation { origin: None, refuses_links: true };
        Ok((self.client.leasing((!keep).then_some(LEASE)).create_with(&image, options, &creation).await?, keep))
    }

    /// The address on the host's loopback that leads to that port, for as long as this server runs.
    pub async fn expose(&self, sandbox: &Sandbox, guest: u16) -> Result<SocketAddr> {
        let key = (sandbox.id().to_owned(), sandbox.generation(), guest);
        if let Some(forward) = self.forwards.lock().get(&key) {
            return Ok(forward.address);
        }
        let forward =
            sandbox.forward(Port { host: (Ipv4Addr::LOCALHOST, 0).into(), guest, transport: Transport::Tcp }).await?;
        Ok(self.forwards.lock().entry(key).or_insert(forward).address)
    }

    pub async fn remove(&self, name: &Name) -> Result {
        let sandbox = self.client.open(name)?;
        self.forwards.lock().retain(|(id, ..), _| id != sandbox.id());
        self.client.remove(name, true).await
    }

    fn passing(&self) -> Result<Vec<Name>> {
        Ok(self.members()?.into_iter().filter(|(_, is_kept)| !is_kept).map(|(name, _)| name).collect())
    }

    /// So the sandboxes go even if this server is killed.
    pub async fn renew_leases(&self) -> Infallible {
        loop {
            tokio::time::sleep(RENEWAL_INTERVAL).await;
            for name in self.passing().inspect_err(|error| warn!(%error, "cannot renew the leases")).unwrap_or_default()
            {
                // Each by itself, since one that boots answers only when it has.
                let client = self.client.clone();
                tokio::spawn(async move {
                    match client.lease(&name, Some(LEASE)).await {
                        Err(error) if error.code() != Code::NoSuchSandbox => {
                            warn!(%error, "cannot renew the lease of {name}")
                        }
                        _ => {}
                    }
                });
            }
        }
    }

    pub async fn remove_passing(&self) -> Result {
        let mut outcome = Ok(());
        for name in self.passing()? {
            outcome = outcome.and(self.remove(&name).await);
        }
        outcome
    }
}
