//! The saved memory of a suspended sandbox. It is good only as long as no guest has written to the disk.

use std::fs;

use berth_model::{Result, Spec, at};

use super::folder::SandboxFolder;
use crate::files;
use crate::snapshots::SavedMachine;
use crate::staging::Staging;

impl SandboxFolder {
    pub fn suspension(&self) -> SavedMachine {
        SavedMachine::at(self.path().join("suspended"))
    }

    /// Where a suspension is from the moment that it is woken, until the end of the generation that has it mapped.
    pub fn woken(&self) -> SavedMachine {
        SavedMachine::at(self.woken_path())
    }

    pub fn is_suspended(&self) -> bool {
        self.suspension().path().exists()
    }

    pub fn stage_suspension(&self) -> Result<Staging> {
        Staging::new(&self.staging())
    }

    /// All that the guest has written must be synced, and so must `staging`. After a failure the guest may go on.
    pub fn publish_suspension(&self, staging: Staging) -> Result {
        self.guard()?;
        let path = self.suspension().path().to_owned();
        let published = staging.publish(&path).map_err(at(&path)).and_then(|()| files::sync(self.path()));
        published.or_else(|error| self.discard_suspension().and(Err(error)))
    }

    /// Comes before a guest gets the disk.
    pub fn spend_suspension(&self) -> Result {
        files::remove_tree(self.woken().path())?;
        fs::rename(self.suspension().path(), self.woken().path()).map_err(at(self.suspension().path()))?;
        files::sync(self.path())
    }

    /// Undoes [`SandboxFolder::spend_suspension`], if no guest has written to a disk since.
    pub fn unspend_suspension(&self) -> Result {
        self.guard()?;
        fs::rename(self.woken().path(), self.suspension().path()).map_err(at(self.woken().path()))
    }

    fn guard(&self) -> Result {
        if !self.spec()?.guards_suspension {
            self.change_spec(|spec| Ok(Spec { guards_suspension: true, ..spec }))?;
        }
        Ok(())
    }

    /// Makes it a sandbox that has merely stopped.
    pub fn discard_suspension(&self) -> Result {
        if self.is_suspended() {
            self.spend_suspension()?;
        }
        files::remove_tree(self.woken().path())?;
        self.unguard()
    }

    /// Lets an older berth open a sandbox that is no longer suspended.
    fn unguard(&self) -> Result {
        if self.spec()?.guards_suspension {
            self.change_spec(|spec| Ok(Spec { guards_suspension: false, ..spec }))?;
        }
        Ok(())
    }
}
