//! The operator's caps. What is in use is read from the home each time.

use std::collections::BTreeMap;

use berth_client::{Client, Code, Error, Name, Result, Shape};
use parking_lot::Mutex;

use crate::command::Caps;

pub struct Admission {
    client: Client,
    caps: Caps,
    /// The sandboxes that have been admitted, and may not show in the home yet.
    starting: Mutex<Vec<(Name, Shape)>>,
}

/// Holds room for a sandbox until that has started or failed to.
pub struct Place<'a> {
    admission: &'a Admission,
    name: Name,
}

/// Each sandbox, with its shape if it runs.
pub type Census = BTreeMap<Name, Option<Shape>>;

pub fn census(client: &Client) -> Result<Census> {
    let mut census = Census::new();
    for name in client.names()? {
        let folder = client.home().sandbox(&name);
        match folder.spec().and_then(|spec| Ok(folder.keeper_pid()?.map(|_| spec.options.shape()))) {
            Ok(shape) => census.insert(name, shape),
            Err(Error::NoSuchSandbox(_)) => continue,
            Err(error) if matches!(error.code(), Code::Damaged | Code::NewerFormat) => census.insert(name, None),
            Err(error) => return Err(error),
        };
    }
    Ok(census)
}

pub fn cpus(census: &Census) -> f64 {
    census.values().flatten().map(|shape| f64::from(shape.cpus)).sum::<f64>().abs()
}

pub fn memory(census: &Census) -> u64 {
    census.values().flatten().fold(0, |sum, shape| shape.memory_bytes.saturating_add(sum))
}

impl Admission {
    pub fn new(client: Client, caps: Caps) -> Self {
        Self { client, caps, starting: Mutex::default() }
    }

    /// For a sandbox that is about to be made or started.
    pub fn admit(&self, name: &Name, shape: Shape) -> Result<Place<'_>> {
        let mut starting = self.starting.lock();
        if self.caps != Caps::default() {
            let mut census = census(&self.client)?;
            census.extend(starting.iter().map(|(name, shape)| (name.clone(), Some(*shape))));
            match census.insert(name.clone(), Some(shape)) {
                None => self.check_count(&census).and(self.check_sums(&census))?,
                Some(None) => self.check_sums(&census)?,
                Some(Some(_)) => {}
            }
        }
        starting.push((name.clone(), shape));
        Ok(Place { admission: self, name: name.clone() })
    }

    /// For one that is there.
    pub fn admit_again(&self, name: &Name) -> Result<Place<'_>> {
        let folder = self.client.home().sandbox(name);
        let spec = if folder.is_suspended() { folder.spec()? } else { folder.spec()?.at_next_boot() };
        self.admit(name, spec.options.shape())
    }

    fn check_count(&self, census: &Census) -> Result {
        match self.caps.max_sandboxes {
            Some(most) if census.len() > most => Err(past(format!("{most} sandboxes; remove one"))),
            _ => Ok(()),
        }
    }

    fn check_sums(&self, census: &Census) -> Result {
        let remedy = "stop a sandbox, or ask for less";
        if let Some(most) = self.caps.max_cpus.filter(|most| cpus(census) > f64::from(*most) + 1e-6) {
            return Err(past(format!("{most} CPUs; {remedy}")));
        }
        if let Some(most) = self.caps.max_memory.filter(|most| memory(census) > *most) {
            return Err(past(format!("{} MiB of memory; {remedy}", most >> 20)));
        }
        Ok(())
    }
}

fn past(cap: String) -> Error {
    Error::new(Code::LimitReached, format!("that would pass this server's cap of {cap}"))
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut starting = self.admission.starting.lock();
        if let Some(index) = starting.iter().position(|(name, _)| *name == self.name) {
            starting.swap_remove(index);
        }
    }
}
