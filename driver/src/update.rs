//! Changes to a sandbox that exists.

use std::time::Duration;

use berth_model::{Changes, OnExpire};

use crate::error::Result;
use crate::released::name::Name;
use crate::released::network::{Network, Port, Rule};

/// Made by [`Berth::update`](crate::Berth::update). It may gain methods.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[must_use]
pub struct Update {
    client: berth_client::Client,
    name: berth_model::Name,
    changes: Changes,
}

impl Update {
    pub(crate) fn new(client: berth_client::Client, name: &Name) -> Self {
        Self { client, name: name.0.clone(), changes: Changes::default() }
    }

    /// It counts from now, and from each later start. `None` takes it away.
    pub fn ttl(mut self, time: Option<Duration>) -> Self {
        self.changes.ttl = Some(time.unwrap_or_default());
        self
    }

    pub fn idle(mut self, time: Option<Duration>) -> Self {
        self.changes.idle = Some(time.unwrap_or_default());
        self
    }

    pub fn on_expire(mut self, action: OnExpire) -> Self {
        self.changes.on_expire = Some(action);
        self
    }

    /// Connections that it does not allow are closed.
    pub fn network(mut self, network: Network) -> Self {
        self.changes.network = Some(network.to_model());
        self
    }

    /// These take the place of all earlier denials.
    pub fn deny(mut self, rules: impl IntoIterator<Item = Rule>) -> Self {
        self.changes.deny = Some(rules.into_iter().map(|rule| rule.0).collect());
        self
    }

    /// It takes the place of any port at its host address.
    pub fn publish(mut self, port: Port) -> Self {
        self.changes.publish.push(port.into());
        self
    }

    pub fn unpublish(mut self, guest_port: u16) -> Self {
        self.changes.unpublish.push(guest_port);
        self
    }

    pub fn publish_udp(mut self, port: Port) -> Self {
        self.changes.publish.push(port.for_udp());
        self
    }

    pub fn unpublish_udp(mut self, guest_port: u16) -> Self {
        self.changes.unpublish_udp.push(guest_port);
        self
    }

    /// As [`SandboxBuilder::secret`](crate::SandboxBuilder::secret). A bare name gives a secret a new value.
    pub fn secret(mut self, secret: &str, value: &str) -> Result<Self> {
        self.changes.secrets.push(berth_client::secrets::with_value(secret, value)?);
        Ok(self)
    }

    pub fn remove_secret(mut self, name: impl Into<String>) -> Self {
        self.changes.remove_secrets.push(name.into());
        self
    }

    /// The authorities in this PEM file take the place of those that may vouch for the secrets' hosts.
    pub fn secret_ca(mut self, file: impl AsRef<std::path::Path>) -> Result<Self> {
        self.changes.secret_authorities = Some(berth_client::secrets::authorities(&[file.as_ref().into()])?);
        Ok(self)
    }

    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.changes.labels.insert(key.into(), value.into());
        self
    }

    pub fn unlabel(mut self, key: impl Into<String>) -> Self {
        self.changes.unlabel.push(key.into());
        self
    }

    /// From the next boot, as are the next two.
    pub fn cpus(mut self, number: f64) -> Result<Self> {
        self.changes.cpus = Some(number.try_into()?);
        Ok(self)
    }

    pub fn memory(mut self, bytes: u64) -> Self {
        self.changes.memory = Some(bytes);
        self
    }

    /// A disk can only grow.
    pub fn disk(mut self, bytes: u64) -> Self {
        self.changes.disk = Some(bytes);
        self
    }

    /// Makes all of the changes, or none.
    pub async fn apply(self) -> Result {
        Ok(self.client.update(&self.name, self.changes).await?)
    }
}
