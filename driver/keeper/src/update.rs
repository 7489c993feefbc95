//! Gives a running sandbox new options: all of those that are asked for, or none.

use std::sync::Arc;

use berth_model::{Changes, Engine, Policy, Result};
use berth_runtime::supervisor::Supervisor;
use berth_store::SandboxFolder;
use tokio::sync::{Mutex, watch};
use tracing::info;

use crate::expiry;
use crate::guest::Guest;
use crate::machine::Machine;
use crate::ports::Published;
use crate::rules::Need;
use crate::secrets::Secrets;

pub struct Updates<M> {
    pub guest: Guest<M>,
    pub folder: SandboxFolder,
    pub engine: Engine,
    pub supervisor: Arc<Supervisor>,
    /// Its lock also makes updates take turns.
    pub ports: Mutex<Published>,
    pub policy: watch::Sender<Policy>,
    pub secrets: Arc<Secrets>,
}

impl<M: Machine> Updates<M> {
    pub async fn apply(&self, changes: &Changes) -> Result {
        let shared = &self.guest.shared;
        let mut ports = self.ports.lock().await;
        let known = self.secrets.list();
        let changes_variables = !changes.remove_secrets.is_empty()
            || changes.secrets.iter().any(|new| known.iter().all(|old| old.name != new.name));
        shared.admit(if changes_variables { Need::Awake } else { Need::Staying }).await?;
        let host_memory = nix::sys::sysinfo::sysinfo()?.ram_total();
        let mut bound = Vec::new();
        let spec = self.folder.change_spec(|spec| {
            let changed = changes.apply(spec, host_memory)?;
            changed.options.check_expiry(self.engine)?;
            bound = ports.bind_missing(&changed.options.ports)?;
            Ok(changed)
        })?;
        info!("the sandbox's options have changed");

        if let Some(name) = changes.name.clone() {
            shared.update(|rules| rules.rename(name));
        }
        if changes.ttl.is_some() || changes.idle.is_some() || changes.on_expire.is_some() {
            expiry::set(shared, spec.options.expiry, changes.ttl.is_some());
        }
        self.policy.send_replace(spec.options.policy());
        ports.keep_only(&spec.options.ports).await;
        ports.serve(bound, &self.guest, &self.supervisor);
        shared.journal(|journal| journal.change_status(|status| status.ports = ports.list()));
        if changes.concern_secrets() {
            self.secrets.configure(&spec.options).await?;
        }
        if changes_variables {
            self.secrets.tell_guest(&spec.options).await?;
        }
        Ok(())
    }
}
