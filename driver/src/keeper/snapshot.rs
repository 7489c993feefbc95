//! Saves a running sandbox. Whatever fails, and whoever is killed, the sandbox goes on.

use std::path::PathBuf;
use std::time::Duration;

use berth_protocol::control::Question;

use super::Keeper;
use crate::error::{Result, invalid};
use crate::{Engine, stored};

const FREEZE_PATIENCE: Duration = Duration::from_secs(30);

pub async fn save(keeper: &Keeper, folder: PathBuf) -> Result {
    if keeper.boot.engine != Engine::Kvm {
        return invalid("the emulated engine takes no snapshots; use a host with KVM");
    }
    if !keeper.spec.options.volumes.is_empty() {
        return invalid(
            "a sandbox with a shared folder takes no snapshots; bring the files in with `berth cp` instead of -v",
        );
    }
    let _alone = keeper.transition.lock().await;
    let booted = keeper.working().await?;
    let save = async {
        // Frozen processes stay so in a copy until that has fresh entropy, its name and the time.
        let frozen = tokio::time::timeout(FREEZE_PATIENCE, booted.guest.ask(Question::Freeze(true))).await;
        frozen
            .or_else(|_| invalid("the guest does not answer, so it cannot be saved; try again when it is running"))??;
        booted.machine.set_paused(true).await?;
        // Before the machine is saved, so that the ledger knows of no exit that the copy has not seen.
        stored::replace(&folder.join("processes.jsonl"), &keeper.processes.encode()?, false)?;
        booted.machine.save(&folder).await?;
        let disk = keeper.folder.disk();
        stored::blocking(move || stored::copy_sparse(&disk, &folder.join("disk"))).await
    };
    let saved = save.await;
    booted.machine.set_paused(false).await?;
    let _ = tokio::time::timeout(FREEZE_PATIENCE, booted.guest.ask(Question::Freeze(false))).await;
    saved
}
