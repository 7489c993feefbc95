//! The options of a sandbox, and what they mean to the client.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use berth_client::{
    Changes, Error, NamedVolume, Options, ProcessSpec, Pull, Result, Tmpfs, Volume, secrets, text, user_input,
};
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use crate::server::extract::parse;
use berth_serving::Permits;

/// A number of bytes, or a string such as `512M`.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "a size is a number of bytes, or a string such as \"512M\"")]
pub enum Size {
    Bytes(u64),
    Text(String),
}

pub fn bytes(size: &Option<Size>) -> Result<Option<u64>> {
    match size {
        Some(Size::Bytes(bytes)) => Ok(Some(*bytes)),
        Some(Size::Text(size)) => text::size(size).map(Some),
        None => Ok(None),
    }
}

/// Ten years.
const MAX_SECONDS: f64 = 315_360_000.0;

/// Zero is refused, since a budget that has run out must not lift the limit.
pub fn seconds(field: &str, seconds: f64) -> Result<Duration> {
    if (0.001..=MAX_SECONDS).contains(&seconds) {
        return Ok(Duration::from_secs_f64(seconds));
    }
    Err(Error::invalid(format!("{field} is from 0.001 seconds to ten years; change it, or leave it out")))
}

/// As [`seconds`], for a wait that may be none.
pub fn patience(field: &str, time: f64) -> Result<Duration> {
    if (0.0..0.001).contains(&time) { Ok(Duration::ZERO) } else { seconds(field, time) }
}

pub fn lease(term: Option<f64>) -> Result<Option<Duration>> {
    term.map(|term| berth_client::check_lease(seconds("lease", term)?)).transpose()
}

/// Linux takes no string with a zero byte in it.
pub fn check_text<'a>(field: &str, texts: impl IntoIterator<Item = &'a String>) -> Result {
    if texts.into_iter().any(|text| text.contains('\0')) {
        return Err(Error::invalid(format!("{field} has a zero byte; remove it")));
    }
    Ok(())
}

pub fn command(words: Vec<String>) -> Result<Vec<String>> {
    check_text("command", &words)?;
    if words.is_empty() { Err(Error::invalid("command is empty; give a program and its arguments")) } else { Ok(words) }
}

pub fn variables(env: BTreeMap<String, String>) -> Result<Vec<(String, String)>> {
    check_text("env", env.keys().chain(env.values()))?;
    if let Some(name) = env.keys().find(|name| name.is_empty() || name.contains('=')) {
        return Err(Error::invalid(format!("{name:?} is no variable's name; give one with no = in it")));
    }
    Ok(env.into_iter().collect())
}

fn parse_some<T: FromStr<Err: Display>>(field: &str, text: &Option<String>) -> Result<Option<T>> {
    text.as_ref().map(|text| parse(field, text)).transpose()
}

fn parse_all<T: FromStr<Err: Display>>(field: &str, texts: &[String]) -> Result<Vec<T>> {
    texts.iter().map(|text| parse(field, text)).collect()
}

/// Tells `null` from a field that is missing.
fn nullable<'de, D: Deserializer<'de>>(field: D) -> Result<Option<Option<f64>>, D::Error> {
    Option::deserialize(field).map(Some)
}

/// To [`Changes`], zero is no limit.
fn limit(field: &str, time: Option<Option<f64>>) -> Result<Option<Duration>> {
    time.map(|time| time.map_or(Ok(Duration::ZERO), |time| seconds(field, time))).transpose()
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Secret {
    /// Of the variable that has its placeholder in the guest.
    name: String,
    /// In an update, none means those that it has.
    #[serde(default)]
    hosts: Vec<String>,
    /// Without it, that of the server's variable.
    value: Option<String>,
}

impl Secret {
    fn resolve(&self, permits: Option<&Permits>) -> Result<berth_client::Secret> {
        if self.name.contains('@') {
            return Err(Error::invalid("a secret's name is that of a variable; give its hosts in `hosts`"));
        }
        let text =
            if self.hosts.is_empty() { self.name.clone() } else { format!("{}@{}", self.name, self.hosts.join(",")) };
        match &self.value {
            Some(value) => secrets::with_value(&text, value),
            None => {
                permits.iter().try_for_each(|permits| permits.check_variable(&self.name))?;
                secrets::from_variables(&text, &[])
            }
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum MountKind {
    Volume,
    Bind,
    Tmpfs,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    #[serde(rename = "type")]
    pub kind: MountKind,
    /// A volume's name, or an absolute path on the host.
    pub source: Option<String>,
    pub target: String,
    #[serde(default)]
    pub read_only: bool,
}

impl Mount {
    fn add_to(self, options: &mut Options, permits: Option<&Permits>) -> Result {
        let Self { kind, source, target: guest, read_only } = self;
        check_text("target", [&guest])?;
        if !guest.starts_with('/') {
            return Err(Error::invalid(format!("the target {guest:?} is not absolute; begin it with /")));
        }
        match (kind, source) {
            (MountKind::Tmpfs, None) => {
                options.tmpfs.push(Tmpfs { guest, options: if read_only { "ro" } else { "" }.into() })
            }
            (MountKind::Volume, Some(name)) => {
                options.named_volumes.push(NamedVolume { name: parse("source", &name)?, guest, read_only })
            }
            (MountKind::Bind, Some(host)) if host.starts_with('/') => {
                // Before anything tells whether it is there.
                permits.iter().try_for_each(|permits| permits.check_share(host.as_ref()))?;
                options.volumes.push(user_input::share(Volume { host: host.into(), guest, read_only })?);
            }
            _ => {
                return Err(Error::invalid(
                    "a mount's source is wrong; give a volume its name, a bind an absolute path, and a tmpfs none",
                ));
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum PullPolicy {
    #[default]
    Missing,
    Always,
    Never,
}

impl From<PullPolicy> for Pull {
    fn from(policy: PullPolicy) -> Self {
        match policy {
            PullPolicy::Missing => Self::Missing,
            PullPolicy::Always => Self::Always,
            PullPolicy::Never => Self::Never,
        }
    }
}

/// A request with its own fields, and those that both a new sandbox and an update have. serde cannot refuse an unknown
/// field of a struct that is flattened.
macro_rules! with_changeable_fields {
    (pub struct $name:ident { $($own:tt)* }) => {
        #[derive(Deserialize, ToSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($own)*
            cpus: Option<f64>,
            memory: Option<Size>,
            disk: Option<Size>,
            /// `none` or `public`.
            net: Option<String>,
            /// Only these can be reached.
            #[serde(default)]
            allow: Vec<String>,
            /// These never can.
            deny: Option<Vec<String>>,
            /// Each is `[ADDRESS:]HOST_PORT:GUEST_PORT[/udp]`.
            #[serde(default)]
            publish: Vec<String>,
            #[serde(default)]
            secrets: Vec<Secret>,
            /// Who may vouch for the secrets' hosts, in PEM.
            secret_ca: Option<String>,
            #[serde(default)]
            labels: BTreeMap<String, String>,
            /// Seconds, or `null` for no limit.
            #[serde(default, deserialize_with = "nullable")]
            #[schema(value_type = Option<f64>)]
            ttl: Option<Option<f64>>,
            /// The same, with no client attached and no byte moved.
            #[serde(default, deserialize_with = "nullable")]
            #[schema(value_type = Option<f64>)]
            idle: Option<Option<f64>>,
            /// `stop`, `suspend` or `remove`.
            on_expire: Option<String>,
        }

        impl $name {
            /// `permits` are there for a remote caller.
            fn common_changes(&self, permits: Option<&Permits>) -> Result<Changes> {
                let deny = self.deny.as_ref().map(|rules| user_input::denials(parse_all("deny", rules)?));
                let authorities = self.secret_ca.as_ref().map(|text| secrets::authorities_in(text, "secret_ca"));
                Ok(Changes {
                    cpus: self.cpus.map(TryFrom::try_from).transpose()?,
                    memory: bytes(&self.memory)?,
                    disk: bytes(&self.disk)?,
                    network: user_input::network(parse_some("net", &self.net)?, parse_all("allow", &self.allow)?)?,
                    deny: deny.transpose()?.map(Option::unwrap_or_default),
                    publish: parse_all("publish", &self.publish)?,
                    secrets: self.secrets.iter().map(|secret| secret.resolve(permits)).collect::<Result<_>>()?,
                    secret_authorities: authorities.transpose()?,
                    labels: self.labels.clone(),
                    ttl: limit("ttl", self.ttl)?,
                    idle: limit("idle", self.idle)?,
                    on_expire: parse_some("on_expire", &self.on_expire)?,
                    ..Changes::default()
                })
            }
        }
    };
}

with_changeable_fields! {
    pub struct NewSandbox {
        #[schema(example = "builtin")]
        pub image: String,
        #[serde(default)]
        pub pull: PullPolicy,
        name: Option<String>,
        /// Seconds.
        pub lease: Option<f64>,
        /// Its main process, at whose exit it stops.
        command: Option<Vec<String>>,
        #[serde(default)]
        env: BTreeMap<String, String>,
        workdir: Option<String>,
        user: Option<String>,
        hostname: Option<String>,
        #[serde(default)]
        mounts: Vec<Mount>,
        /// Only what is mounted can be written.
        #[serde(default)]
        read_only: bool,
        keep_output: Option<Size>,
        #[serde(default)]
        dns: Vec<String>,
        /// A URL, or `none`.
        proxy: Option<String>,
        /// More authorities for the guest to trust, in PEM.
        trust_ca: Option<String>,
        /// `auto`, `kvm` or `emulated`.
        engine: Option<String>,
        /// An absolute path on the host.
        kernel: Option<String>,
        /// It uses no boot template.
        #[serde(default)]
        cold: bool,
    }
}

impl NewSandbox {
    pub fn options(self, defaults: Options, permits: Option<&Permits>) -> Result<Options> {
        let defaults = self.common_changes(permits)?.into_options(defaults);
        check_text("a path or a user", [&self.workdir, &self.user, &self.kernel].into_iter().flatten())?;
        if self.kernel.as_ref().is_some_and(|path| !path.starts_with('/')) {
            return Err(Error::invalid("the kernel's path is not absolute; begin it with /"));
        }
        let authorities = self.trust_ca.map(|text| secrets::authorities_in(&text, "trust_ca"));
        let mut options = Options {
            name: parse_some("name", &self.name)?,
            main: self.command.map(command).transpose()?.map(|argv| ProcessSpec { argv, ..ProcessSpec::default() }),
            env: variables(self.env)?,
            workdir: self.workdir,
            user: self.user,
            hostname: self.hostname.as_deref().map(user_input::host_name).transpose()?,
            read_only: self.read_only,
            keep_output: bytes(&self.keep_output)?,
            dns: parse_all("dns", &self.dns)?,
            proxy: self.proxy.map_or(Ok(defaults.proxy.clone()), |url| user_input::proxy(&url))?,
            authorities: authorities.transpose()?.unwrap_or_default(),
            engine: parse_some("engine", &self.engine)?.unwrap_or(defaults.engine),
            kernel: self.kernel.map(PathBuf::from),
            cold: self.cold,
            ..defaults
        };
        self.mounts.into_iter().try_for_each(|mount| mount.add_to(&mut options, permits))?;
        Ok(options)
    }
}

with_changeable_fields! {
    pub struct Update {
        /// Ports of the guest, such as `8000` or `"53/udp"`.
        #[serde(default)]
        unpublish: Vec<GuestPort>,
        #[serde(default)]
        remove_labels: Vec<String>,
        #[serde(default)]
        remove_secrets: Vec<String>,
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "a port is a number, or a string such as \"53/udp\"")]
pub enum GuestPort {
    Tcp(u16),
    Text(String),
}

impl Update {
    pub fn changes(self, permits: Option<&Permits>) -> Result<Changes> {
        let mut changes = self.common_changes(permits)?;
        changes.unlabel = self.remove_labels;
        changes.remove_secrets = self.remove_secrets;
        for port in self.unpublish {
            match port {
                GuestPort::Tcp(number) => changes.unpublish.push(number),
                GuestPort::Text(text) => changes.unpublish(parse::<berth_client::Port>("unpublish", &text)?.in_guest()),
            }
        }
        Ok(changes)
    }
}
