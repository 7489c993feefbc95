//! The options of a sandbox that [`Options`] does not have.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use berth_client::secrets;
use berth_image::Image;
use berth_model::{LogLevel, NamedVolume, OnDisconnect, OnExpire, Tmpfs};

use crate::error::Result;
use crate::process::Process;
use crate::released::name::Name;
use crate::released::network::{Port, Rule};
use crate::released::options::Options;
use crate::sandbox::Sandbox;

/// Made by [`Berth::sandbox`](crate::Berth::sandbox). It may gain methods.
///
/// A sandbox that uses one of these options is stored in format 2, which berth's first release refuses to open.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[must_use]
pub struct SandboxBuilder {
    client: berth_client::Client,
    options: berth_model::Options,
}

impl SandboxBuilder {
    pub(crate) fn new(client: berth_client::Client, options: Options) -> Self {
        Self { options: options.over(client.options()), client }
    }

    /// How much its keeper logs at every start, whatever the setting is then.
    pub fn log_level(mut self, level: LogLevel) -> Self {
        self.options.log_level = Some(level);
        self
    }

    /// How many bytes of its detached and abandoned processes' output the host keeps. The default is 256 MiB.
    pub fn keep_output(mut self, bytes: u64) -> Self {
        self.options.keep_output = Some(bytes);
        self
    }

    /// It expires this long after each start.
    pub fn ttl(mut self, time: Duration) -> Self {
        self.options.expiry.ttl = Some(time);
        self
    }

    /// It expires after this long with no client attached and no byte moved.
    pub fn idle(mut self, time: Duration) -> Self {
        self.options.expiry.idle = Some(time);
        self
    }

    pub fn on_expire(mut self, action: OnExpire) -> Self {
        self.options.expiry.action = action;
        self
    }

    /// Mounts a named volume, which is made if it is not there.
    pub fn volume(mut self, name: &Name, guest: impl Into<String>, read_only: bool) -> Self {
        self.options.named_volumes.push(NamedVolume { name: name.0.clone(), guest: guest.into(), read_only });
        self
    }

    /// Mounts an empty folder in the guest's memory. `options` are as `mount -o` takes them.
    pub fn tmpfs(mut self, guest: impl Into<String>, options: impl Into<String>) -> Self {
        self.options.tmpfs.push(Tmpfs { guest: guest.into(), options: options.into() });
        self
    }

    /// Only what is mounted on the root can be written.
    pub fn read_only(mut self) -> Self {
        self.options.read_only = true;
        self
    }

    pub fn shm_size(mut self, bytes: u64) -> Self {
        self.options.shm_size = Some(bytes);
        self
    }

    /// In place of [`Options::cpus`], a number that need not be whole.
    pub fn cpus(mut self, number: f64) -> Result<Self> {
        self.options.set_cpus(number.try_into()?);
        Ok(self)
    }

    /// `NAME=SOFT[:HARD]`, such as `nofile=1024:4096`.
    pub fn ulimit(mut self, limit: &str) -> Result<Self> {
        self.options.limits.push(limit.parse()?);
        Ok(self)
    }

    /// It wins over all that [`Options::network`] allows. Only the command line has the words `public` and `none`.
    pub fn deny(mut self, rule: Rule) -> Self {
        self.options.deny.push(rule.0);
        self
    }

    /// A URL such as `http://USER:PASSWORD@HOST:PORT`, or `none`. It spares what this process has in `NO_PROXY`.
    pub fn proxy(mut self, url: &str) -> Result<Self> {
        self.options.proxy = berth_client::user_input::proxy(url)?;
        Ok(self)
    }

    pub fn publish_udp(mut self, port: Port) -> Self {
        self.options.ports.push(port.for_udp());
        self
    }

    /// `secret` is `NAME@HOST[:PORT][,HOST…]`. The guest's variable `NAME` has a placeholder, and `value` takes its
    /// place in HTTPS requests to those hosts.
    pub fn secret(mut self, secret: &str, value: &str) -> Result<Self> {
        self.options.secrets.push(secrets::with_value(secret, value)?);
        Ok(self)
    }

    /// The authorities in this PEM file may vouch for the secrets' hosts.
    pub fn secret_ca(mut self, file: impl AsRef<Path>) -> Result<Self> {
        self.options.secret_authorities += &secrets::authorities(&[file.as_ref().into()])?;
        Ok(self)
    }

    /// The same, and the guest trusts them too.
    pub fn trust_ca(mut self, file: impl AsRef<Path>) -> Result<Self> {
        self.options.authorities += &secrets::authorities(&[file.as_ref().into()])?;
        Ok(self)
    }

    /// With `false`, the main process is PID 1. By default it is only if it is `/init`, `/sbin/init` or systemd.
    pub fn init(mut self, init: bool) -> Self {
        self.options.init = Some(init);
        self
    }

    /// A server at which the guest's names are looked up.
    pub fn dns(mut self, server: IpAddr) -> Self {
        self.options.dns.push(server);
        self
    }

    /// A domain in which short names are tried.
    pub fn dns_search(mut self, domain: impl Into<String>) -> Self {
        self.options.dns_search.push(domain.into());
        self
    }

    /// Boots the sandbox, and returns once it is running and any main process has started.
    pub async fn create(self, image: &Image) -> Result<Sandbox> {
        Ok(Sandbox::new(self.client.create(image, self.options).await?))
    }

    /// As [`SandboxBuilder::create`], but attached to the main process from its first byte.
    pub async fn run(self, image: &Image, on_disconnect: OnDisconnect) -> Result<(Sandbox, Process)> {
        let (sandbox, process) = self.client.run(image, self.options, on_disconnect).await?;
        Ok((Sandbox::new(sandbox), Process(process)))
    }
}
