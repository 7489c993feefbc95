//! The helper: a sandbox with no process of the user's, which boots on the disks of one that does not run.
//!
//! Whoever uses it holds the other's lock. It stops with its client, and then removes itself.

use std::fs;
use std::time::Duration;

use berth_model::call::{Boot, BootKind, Call, KeeperSignal};
use berth_model::{Error, NamedVolume, Network, Options, Result, Spec, at};
use berth_store::{SandboxFolder, copy_sparse};
use tracing::debug;

use crate::blocking::{self, acquire};
use crate::client::Client;
use crate::keeper::{self, Keeper};
use crate::launch::abandon_if;
use crate::sandbox::Sandbox;
use crate::spec::new_id;

const MEMORY: u64 = 512 << 20;
/// What one whose client has died gets to flush and end.
const END_TIMEOUT: Duration = Duration::from_secs(70);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HelperDisk {
    Own,
    /// For a suspended sandbox, whose own must stay as it is.
    Copy,
    Blank,
}

/// The options of a helper that mounts nothing.
pub fn helper_options(spec: &Spec) -> Options {
    let own = &spec.options;
    Options {
        // What `diff` and `commit` find is held in memory, so a large sandbox may need its own.
        memory: own.memory.max(MEMORY).min(crate::spec::host_memory().unwrap_or(own.memory) >> 20 << 20),
        disk: own.disk,
        hostname: own.hostname.clone(),
        engine: own.engine,
        kernel: own.kernel.clone(),
        network: Network::none(),
        cold: true,
        auto_remove: true,
        tethered: true,
        keep_output: Some(0),
        ..Options::default()
    }
}

impl Client {
    pub(crate) async fn boot_helper(
        &self,
        folder: &SandboxFolder,
        spec: &Spec,
        options: Options,
        disk: HelperDisk,
    ) -> Result<Sandbox> {
        let spec = Spec { id: new_id(), options, next_shape: None, ..spec.clone() };
        let boot = Boot { kind: BootKind::Helper, new: true, ..self.launcher().plan(&spec, 1)? };
        self.end_helper(folder).await?;
        acquire(folder, SandboxFolder::disk_released).await?;
        let helper = folder.helper();
        let lock = acquire(&helper, SandboxFolder::claim).await?;
        let (from, to) = (folder.disk(), helper.disk());
        let furnish = async {
            helper.link_image(&folder.image())?;
            match disk {
                HelperDisk::Own => fs::hard_link(&from, &to).map_err(at(&from))?,
                HelperDisk::Copy => blocking::run(move || copy_sparse(&from, &to)).await?,
                HelperDisk::Blank => {}
            }
            helper.write_spec(&spec)
        };
        if let Err(error) = furnish.await {
            return Err(abandon_if(true, &helper, error));
        }
        self.launcher().start(helper, lock, &spec, boot, Call::Ready).await?.ready().await
    }

    /// Fails if its disks were not flushed.
    pub(crate) async fn stop_helper(&self, folder: &SandboxFolder, helper: Sandbox) -> Result {
        // Once it has ended it is gone, and so is any word of how.
        let stopped = helper.ask::<()>(Call::Stop(Duration::ZERO)).await;
        drop(helper);
        self.end_helper(folder).await?;
        stopped.map_err(|error| {
            let why = format!(
                "the helper of sandbox {} did not stop cleanly, so nothing is sure to be written",
                folder.name()
            );
            Error::new(error.code(), format!("{why}: {error}"))
        })
    }

    /// Waits for any helper that is on its way out, and removes what is left of it.
    pub(crate) async fn end_helper(&self, folder: &SandboxFolder) -> Result {
        let helper = folder.helper();
        if !helper.path().exists() {
            return Ok(());
        }
        if let Some(keeper) = Keeper::find(&helper)? {
            keeper.signal(KeeperSignal::Stop)?;
            if tokio::time::timeout(END_TIMEOUT, keeper.ended()).await.is_err() {
                debug!("a helper did not end by itself");
            }
        }
        keeper::end_now(&helper, KeeperSignal::Remove).await?;
        helper.erase()
    }

    /// Has the journal replayed of each volume that is to be read, if its last writer did not close it. No machine
    /// that may only read can do that, and the host leaves a guest's file system alone.
    pub(crate) async fn recover_volumes(&self, folder: &SandboxFolder, spec: &Spec) -> Result {
        for mount in spec.options.named_volumes.iter().filter(|mount| mount.read_only) {
            let volume = self.home().volumes().open(&mount.name)?;
            if !volume.is_dirty() {
                continue;
            }
            let locked = volume.clone();
            let _one_at_a_time = blocking::run(move || locked.lock_for_recovery()).await?;
            if volume.is_dirty() {
                let named_volumes = vec![NamedVolume { read_only: false, ..mount.clone() }];
                let options = Options { named_volumes, ..helper_options(spec) };
                let helper = self.boot_helper(folder, spec, options, HelperDisk::Blank).await?;
                self.stop_helper(folder, helper).await?;
            }
        }
        Ok(())
    }
}
