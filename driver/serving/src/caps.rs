//! The operator's caps. What is in use is read from the home each time.

use std::collections::BTreeMap;

use berth_client::{Client, Code, Error, Name, Result, Shape, text};
use clap::Args;
use parking_lot::Mutex;
use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

#[derive(Debug, Clone, Copy, Default, PartialEq, Args)]
pub struct Caps {
    /// Make no sandbox while there are this many
    #[arg(long, value_name = "N")]
    pub max_sandboxes: Option<usize>,
    /// Start none that would take those which run past this many CPUs
    #[arg(long, value_name = "N")]
    pub max_cpus: Option<u32>,
    /// Start none that would take those which run past this much memory
    #[arg(long, value_name = "SIZE", value_parser = memory_cap)]
    pub max_memory: Option<u64>,
}

fn memory_cap(size: &str) -> anyhow::Result<u64> {
    let bytes = text::size(size)?;
    anyhow::ensure!(bytes >= 128 << 20, "no sandbox fits in {bytes} bytes; write a size such as 4G");
    Ok(bytes)
}

pub struct Admission {
    client: Client,
    caps: Caps,
    /// The sandboxes that have been admitted, and may not show in the home yet.
    starting: Mutex<Vec<(Name, Share)>>,
    /// Keeps a sandbox from growing between its admission and its boot.
    shapes: RwLock<()>,
}

/// Holds room for a sandbox until that has started or failed to.
pub struct Place<'a> {
    admission: &'a Admission,
    name: Name,
    share: Share,
    _shapes: Option<RwLockReadGuard<'a, ()>>,
}

/// What a sandbox takes of the host.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Share {
    pub cpus: f64,
    pub memory: u64,
}

impl From<Shape> for Share {
    fn from(shape: Shape) -> Self {
        Self { cpus: shape.cpus.into(), memory: shape.memory_bytes }
    }
}

impl Share {
    fn widen(&mut self, other: Self) {
        *self = Self { cpus: self.cpus.max(other.cpus), memory: self.memory.max(other.memory) };
    }
}

/// Each sandbox. One that does not run takes nothing.
pub type Census = BTreeMap<Name, Share>;

pub fn census(client: &Client) -> Result<Census> {
    let mut census = Census::new();
    for name in client.names()? {
        let folder = client.home().sandbox(&name);
        match folder.spec().and_then(|spec| Ok(folder.keeper_pid()?.map(|_| spec.options.shape()))) {
            Ok(shape) => census.insert(name, shape.map(Share::from).unwrap_or_default()),
            Err(Error::NoSuchSandbox(_)) => continue,
            Err(error) if matches!(error.code(), Code::Damaged | Code::NewerFormat) => {
                census.insert(name, Share::default())
            }
            Err(error) => return Err(error),
        };
    }
    Ok(census)
}

pub fn total(census: &Census) -> Share {
    let add = |sum: Share, share: &Share| Share {
        cpus: sum.cpus + share.cpus,
        memory: sum.memory.saturating_add(share.memory),
    };
    census.values().fold(Share::default(), add)
}

impl Admission {
    pub fn new(client: Client, caps: Caps) -> Self {
        Self { client, caps, starting: Mutex::default(), shapes: RwLock::default() }
    }

    /// For a sandbox that is about to be made or started.
    pub fn admit(&self, name: &Name, shape: Shape) -> Result<Place<'_>> {
        let mut starting = self.starting.lock();
        if self.caps != Caps::default() {
            let mut census = census(&self.client)?;
            starting.iter().for_each(|(name, share)| census.entry(name.clone()).or_default().widen(*share));
            let before = census.get(name).copied();
            census.entry(name.clone()).or_default().widen(shape.into());
            if before.is_none() {
                self.check_count(&census)?;
            }
            if before != census.get(name).copied() {
                self.check_sums(total(&census))?;
            }
        }
        starting.push((name.clone(), shape.into()));
        Ok(Place { admission: self, name: name.clone(), share: shape.into(), _shapes: None })
    }

    /// For one that is there.
    pub async fn admit_again(&self, name: &Name) -> Result<Place<'_>> {
        let shapes = self.fix_shapes().await;
        let folder = self.client.home().sandbox(name);
        let spec = if folder.is_suspended() { folder.spec()? } else { folder.spec()?.at_next_boot() };
        let mut place = self.admit(name, spec.options.shape())?;
        place._shapes = Some(shapes);
        Ok(place)
    }

    pub async fn fix_shapes(&self) -> RwLockReadGuard<'_, ()> {
        self.shapes.read().await
    }

    /// To be held while a sandbox's shape changes.
    pub async fn free_shapes(&self) -> Option<RwLockWriteGuard<'_, ()>> {
        if self.caps == Caps::default() { None } else { Some(self.shapes.write().await) }
    }

    fn check_count(&self, census: &Census) -> Result {
        match self.caps.max_sandboxes {
            Some(most) if census.len() > most => Err(past(format!("{most} sandboxes; remove one"))),
            _ => Ok(()),
        }
    }

    fn check_sums(&self, total: Share) -> Result {
        let remedy = "stop a sandbox, or ask for less";
        if let Some(most) = self.caps.max_cpus.filter(|most| total.cpus > f64::from(*most) + 1e-6) {
            return Err(past(format!("{most} CPUs; {remedy}")));
        }
        if let Some(most) = self.caps.max_memory.filter(|most| total.memory > *most) {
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
        if let Some(index) = starting.iter().position(|(name, share)| *name == self.name && *share == self.share) {
            starting.swap_remove(index);
        }
    }
}
