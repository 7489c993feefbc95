//! Changes the options or the name of a sandbox. While that runs, its keeper does.

use std::time::SystemTime;

use berth_model::call::Call;
use berth_model::{Capability, Changes, Code, Error, Name, Result, Status, text};
use berth_store::SandboxFolder;
use berth_store::files::{self, Wait};

use crate::blocking::acquire;
use crate::client::{Client, Settled};
use crate::host::resolve_engine;
use crate::keeper::Keeper;
use crate::launch::abandon_if;
use crate::sandbox::Sandbox;
use crate::spec::host_memory;

impl Client {
    /// Makes all of the changes, or none.
    pub async fn update(&self, name: &Name, changes: Changes) -> Result {
        match self.settled(name).await? {
            Settled::Running(sandbox) => {
                changes.needs().into_iter().try_for_each(|capability| sandbox.require(capability))?;
                sandbox.ask(Call::Update(Box::new(changes))).await
            }
            Settled::Ended(folder, _lock) => {
                let change = |spec| {
                    let changed = changes.apply(spec, host_memory()?)?;
                    if changes.on_expire.is_some() {
                        changed.options.check_expiry(resolve_engine(self.host(), changed.options.engine)?.0)?;
                    }
                    Ok(changed)
                };
                folder.change_spec(change)?;
                if let Some(ttl) = changes.ttl {
                    let expires_at = (!ttl.is_zero()).then(|| text::timestamp(SystemTime::now() + ttl));
                    folder.write_status(&Status { expires_at, ..folder.written_status()? })?;
                }
                Ok(())
            }
        }
    }

    /// The guest learns of it at its next start. A handle from before needs [`Sandbox::after_rename`].
    pub async fn rename(&self, name: &Name, new_name: &Name) -> Result {
        let target = self.home().sandbox(new_name);
        let (folder, lock) = match self.settled(name).await? {
            Settled::Running(sandbox) => {
                sandbox.require(Capability::Update)?;
                let lock = acquire(&sandbox.folder, SandboxFolder::lock).await?;
                (sandbox.folder, lock)
            }
            Settled::Ended(folder, lock) => (folder, lock),
        };
        if Keeper::find(&folder)?.is_none() {
            self.end_helper(&folder).await?;
        }
        // Waiting with one lock in hand could last for ever.
        let _claim = match target.claim(Wait::No) {
            Err(error) if files::is_busy(&error) => return Err(Error::NameTaken(new_name.clone())),
            claim => claim?,
        };
        if let Err(error) = folder.rename(&target) {
            return Err(abandon_if(folder.path().exists(), &target, error));
        }
        drop(lock);
        match self.update(new_name, Changes { name: Some(new_name.clone()), ..Changes::default() }).await {
            // It is on its way down, and the folder's name is the one that counts.
            Err(error) if matches!(error.code(), Code::Stopping | Code::NotRunning | Code::NoSuchSandbox) => Ok(()),
            told => told,
        }
    }
}

impl Sandbox {
    /// The same generation, under whatever name its sandbox has now.
    pub fn after_rename(&self) -> Result<Self> {
        Ok(match self.folder.find_by_id(&self.id)? {
            Some(folder) => Self { folder, ..self.clone() },
            None => self.clone(),
        })
    }
}
