//! What `update` and `rename` change of a sandbox.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_protocol::{Capability, Code};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::expiry::{Expiry, OnExpire};
use crate::name::Name;
use crate::network::{Network, Rule, Secret};
use crate::options::{Cpus, Options, Shape};
use crate::port::{GuestPort, Port};
use crate::spec::{DiskKind, Spec};
use crate::transport::Transport;

const MIB: u64 = 1 << 20;

/// What is unset stays as it is. A keeper refuses a field that it does not know.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Changes {
    /// The one that its folder has been given.
    pub name: Option<Name>,
    /// Zero takes the limit away, here and in the next.
    pub ttl: Option<Duration>,
    pub idle: Option<Duration>,
    pub on_expire: Option<OnExpire>,
    pub network: Option<Network>,
    /// They take the place of all earlier denials.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deny: Option<Vec<Rule>>,
    /// Each takes the place of any port at its host address.
    pub publish: Vec<Port>,
    /// Ports of the guest.
    pub unpublish: Vec<u16>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unpublish_udp: Vec<u16>,
    /// Each takes the place of any of its name, and keeps that one's placeholder. With no hosts it keeps those too.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<Secret>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub remove_secrets: Vec<String>,
    /// They take the place of the earlier ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_authorities: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub unlabel: Vec<String>,
    /// These three count from the next boot.
    pub cpus: Option<Cpus>,
    pub memory: Option<u64>,
    pub disk: Option<u64>,
}

impl Changes {
    /// What a keeper must have to make them.
    pub fn needs(&self) -> Vec<Capability> {
        let mut rules = self.network.iter().flat_map(|network| &network.allow).chain(self.deny.iter().flatten());
        let has_udp = rules.any(Rule::is_udp)
            || self.publish.iter().any(|port| !port.transport.is_tcp())
            || !self.unpublish_udp.is_empty();
        let optional = [has_udp.then_some(Capability::Udp), self.concern_secrets().then_some(Capability::Secrets)];
        [Capability::Update].into_iter().chain(optional.into_iter().flatten()).collect()
    }

    pub fn concern_secrets(&self) -> bool {
        !self.secrets.is_empty() || !self.remove_secrets.is_empty() || self.secret_authorities.is_some()
    }

    pub fn unpublish(&mut self, port: GuestPort) {
        match port.transport {
            Transport::Tcp => self.unpublish.push(port.number),
            Transport::Udp => self.unpublish_udp.push(port.number),
        }
    }

    /// A new sandbox's options: these, and for the rest `defaults`.
    pub fn into_options(self, defaults: Options) -> Options {
        let limit = |time: Option<Duration>| time.filter(|time| !time.is_zero());
        let mut options = Options {
            memory: self.memory.unwrap_or(defaults.memory),
            disk: self.disk.unwrap_or(defaults.disk),
            ports: self.publish,
            network: self.network.unwrap_or(defaults.network.clone()),
            labels: self.labels,
            expiry: Expiry { ttl: limit(self.ttl), idle: limit(self.idle), action: self.on_expire.unwrap_or_default() },
            deny: self.deny.unwrap_or_default(),
            secrets: self.secrets,
            secret_authorities: self.secret_authorities.unwrap_or_default(),
            ..defaults
        };
        if let Some(cpus) = self.cpus {
            options.set_cpus(cpus);
        }
        options
    }

    /// The spec that results, if a sandbox can be made of that on a host with `host_memory` bytes.
    pub fn apply(&self, mut spec: Spec, host_memory: u64) -> Result<Spec> {
        spec.name = self.name.clone().unwrap_or(spec.name);
        spec.next_shape = self.next_shape(&spec)?;
        let options = &mut spec.options;
        let limit = |new: Option<Duration>, old| new.map_or(old, |time| (!time.is_zero()).then_some(time));
        options.expiry.ttl = limit(self.ttl, options.expiry.ttl);
        options.expiry.idle = limit(self.idle, options.expiry.idle);
        options.expiry.action = self.on_expire.unwrap_or(options.expiry.action);
        if let Some(network) = &self.network {
            options.network = network.clone();
        }
        if let Some(deny) = &self.deny {
            options.deny = deny.clone();
        }
        self.change_ports(options)?;
        self.change_secrets(options)?;
        for key in &self.unlabel {
            if options.labels.remove(key).is_none() {
                return Err(Error::invalid(format!("it has no label {key:?}; `berth inspect` shows its labels")));
            }
        }
        options.labels.extend(self.labels.clone());
        spec.clone().at_next_boot().options.check(host_memory)?;
        Ok(spec)
    }

    fn change_ports(&self, options: &mut Options) -> Result {
        let tcp = self.unpublish.iter().map(|&number| GuestPort { number, transport: Transport::Tcp });
        let udp = self.unpublish_udp.iter().map(|&number| GuestPort { number, transport: Transport::Udp });
        for guest in tcp.chain(udp) {
            if options.ports.extract_if(.., |port| port.in_guest() == guest).count() == 0 {
                return Err(Error::invalid(format!("its port {guest} is not published; `berth port` lists those")));
            }
        }
        for new in &self.publish {
            if !options.ports.contains(new) {
                options
                    .ports
                    .retain(|port| port.host != new.host || port.transport != new.transport || new.host.port() == 0);
                options.ports.push(*new);
            }
        }
        Ok(())
    }

    fn change_secrets(&self, options: &mut Options) -> Result {
        for name in &self.remove_secrets {
            if options.secrets.extract_if(.., |secret| secret.name == *name).count() == 0 {
                return Err(Error::invalid(format!("it has no secret {name:?}; `berth inspect` lists its secrets")));
            }
        }
        let policy = options.policy();
        for new in &self.secrets {
            let old = options.secrets.iter_mut().find(|old| old.name == new.name);
            // A value can be changed while the network is off.
            if !old.as_ref().is_some_and(|old| new.hosts.is_empty() || old.has_same_use(new)) {
                new.check(&policy)?;
            }
            match old {
                Some(old) if new.hosts.is_empty() => old.value = new.value.clone(),
                Some(old) => *old = Secret { placeholder: old.placeholder.clone(), ..new.clone() },
                None => options.secrets.push(new.clone()),
            }
        }
        options.drop_secret_variables();
        if let Some(authorities) = &self.secret_authorities {
            options.secret_authorities = authorities.clone();
        }
        Ok(())
    }

    fn next_shape(&self, spec: &Spec) -> Result<Option<Shape>> {
        let present = spec.options.shape();
        let planned = spec.next_shape.unwrap_or(present);
        let next = Shape {
            cpus: self.cpus.unwrap_or(planned.cpus),
            memory_bytes: self.memory.map_or(planned.memory_bytes, |bytes| bytes / MIB * MIB),
            disk_bytes: self.disk.map_or(planned.disk_bytes, |bytes| bytes / MIB * MIB),
        };
        let remedy = format!("run `berth commit {} IMAGE`, and make a sandbox of that with --disk", spec.name);
        if next.disk_bytes < present.disk_bytes {
            let size = present.disk_bytes / MIB;
            return Err(Error::invalid(format!("its disk has {size} MiB, and a disk cannot shrink; {remedy}")));
        }
        if next.disk_bytes > present.disk_bytes && spec.disk_kind == DiskKind::Fixed {
            return Err(Error::new(
                Code::Unsupported,
                format!("an older berth made its disk, which cannot grow; {remedy}"),
            ));
        }
        Ok((next != present).then_some(next))
    }
}
