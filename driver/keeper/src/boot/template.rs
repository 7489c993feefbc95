//! A boot template: the snapshot of a guest that has booted on a blank disk.
//!
//! It is taken before the guest is told its name, its environment or any key, so it holds nothing of a user's.

use std::path::Path;

use berth_model::call::Boot;
use berth_model::{Code, Engine, Error, Result, Spec};
use berth_store::{CacheEntry, SavedMachine, Templates, copy_sparse, files};
use berth_vmm::{Snapshot, WorkingSet};
use tracing::{info, warn};

use crate::machine::Machine;
use crate::machine::vmm::open_snapshot;
use crate::shared::Shared;

const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), env!("BERTH_AGENT_HASH"));

#[derive(Debug, Clone)]
pub struct Template(CacheEntry);

impl Template {
    /// The template for this sandbox, if it can use one. The key is all that the booted guest depends on.
    pub fn of(templates: &Templates, spec: &Spec, boot: &Boot) -> Result<Option<Self>> {
        let options = &spec.options;
        if boot.engine != Engine::Kvm || options.cold {
            return Ok(None);
        }
        let kernel = Templates::stamp(&boot.kernel)?;
        // One device serves any number of shares, and none is mounted yet.
        let device = if options.volumes.is_empty() { "" } else { " shares" };
        // It has found their places empty.
        let volumes = options.named_volumes.len();
        let key = format!(
            "{BUILD} {kernel} {} {} {} {} {volumes}{device}",
            spec.image_disk, options.cpus, options.memory, options.disk
        );
        Ok(Some(Self(templates.entry(&key)?)))
    }

    /// Opens the template and copies its disk to `disk`. `None` if there is none, or its files have changed.
    pub fn take(&self, disk: &Path) -> Result<Option<Snapshot>> {
        let Some(stamps) = self.0.verified_stamps()? else { return Ok(None) };
        let mut snapshot = open_snapshot(self.0.saved())?;
        snapshot.working_set = WorkingSet::parse(&files::read(&self.0.working_set())?.unwrap_or_default());
        copy_sparse(&self.0.saved().disk(), disk)?;
        // Memory and disk must be of one template.
        if self.0.verified_stamps()? != Some(stamps) {
            return Err(Error::new(Code::Stale, "it was replaced while it was being read"));
        }
        if let Err(error) = self.0.mark_used() {
            warn!(%error, "cannot note the use of a template");
        }
        Ok(Some(snapshot))
    }

    /// Notes what the guest has written of this template by the time that its first process runs.
    pub async fn learn_working_set(&self, shared: &Shared, machine: &impl Machine) {
        shared.until(|rules| rules.ledger().records().iter().find_map(|record| record.pid)).await;
        if let Err(error) = machine.save_working_set(&self.0.working_set()).await {
            info!(%error, "the template has no working set yet");
        }
    }

    pub fn discard(&self) -> Result {
        self.0.discard()
    }

    /// The machine must be paused.
    pub async fn save(&self, machine: &impl Machine, disk: &Path) -> Result {
        let staging = self.0.stage()?;
        let staged = SavedMachine::at(staging.path());
        machine.save(&staged).await?;
        copy_sparse(disk, &staged.disk())?;
        self.0.publish(staging)
    }
}
