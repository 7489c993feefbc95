//! What `update` and `rename` change of a sandbox.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_protocol::Code;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::expiry::OnExpire;
use crate::name::Name;
use crate::network::{Network, Rule};
use crate::options::{Cpus, Options, Shape};
use crate::port::Port;
use crate::spec::{DiskKind, Spec};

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
    pub labels: BTreeMap<String, String>,
    pub unlabel: Vec<String>,
    /// These three count from the next boot.
    pub cpus: Option<Cpus>,
    pub memory: Option<u64>,
    pub disk: Option<u64>,
}

impl Changes {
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
        for guest in &self.unpublish {
            if options.ports.extract_if(.., |port| port.guest == *guest).count() == 0 {
                return Err(Error::invalid(format!("its port {guest} is not published; `berth port` lists those")));
            }
        }
        for new in &self.publish {
            if !options.ports.contains(new) {
                options.ports.retain(|port| port.host != new.host || new.host.port() == 0);
                options.ports.push(*new);
            }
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
