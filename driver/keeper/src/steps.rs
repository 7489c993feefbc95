//! Acts for the lifecycle: does each step that it asks for, and gives each its time limit.

use std::convert::Infallible;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use berth_model::{Capability, Code, Error, Pod, Refusal, Result};
use berth_protocol::Question;
use berth_store::{LedgerFile, SandboxFolder, SavedMachine, VolumeFolder, copy_sparse, files};
use tracing::{info, warn};

use crate::agent::{Agent, no_answer};
use crate::egress::Names;
use crate::machine::Machine;
use crate::pod;
use crate::rules::{Generation, Step};
use crate::shared::Shared;

const FREEZE_TIMEOUT: Duration = Duration::from_secs(30);
/// Beyond the grace: what a silent guest has to show that it still lives, and what any has to flush its disk.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(60);
/// What clients get to read the end of their output after a stop.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Steps<M> {
    pub shared: Shared,
    pub machine: Arc<M>,
    pub agent: Agent,
    pub folder: SandboxFolder,
    /// Those that the guest writes.
    pub volumes: Vec<VolumeFolder>,
    /// The file that the machine has as its disk.
    pub disk_inode: Option<u64>,
    pub names: Names,
    /// What the main process gets on a stop.
    pub stop_signal: u8,
    pub pod: Option<Pod>,
}

pub fn inode(path: &Path) -> Result<Option<u64>> {
    Ok(files::if_present(path, path.metadata())?.map(|file| file.ino()))
}

impl<M: Machine> Steps<M> {
    pub async fn run(self) -> Infallible {
        loop {
            let step = self.shared.until(Generation::next_step).await;
            info!(?step, "a step begins");
            let result = self.perform(&step).await;
            if let Err(error) = &result {
                warn!(code = %error.code(), %error, ?step, "a step failed");
            }
            self.shared.update(|rules| rules.step_done(result.map_err(Refusal::from)));
        }
    }

    async fn perform(&self, step: &Step) -> Result {
        match step {
            Step::PauseMachine | Step::PauseAgain => self.machine.set_paused(true).await,
            Step::ResumeMachine => self.machine.set_paused(false).await,
            Step::Wake => match tokio::time::timeout(FLUSH_TIMEOUT, self.machine.wake()).await {
                Ok(woken) => woken,
                Err(_) => Err(Error::new(Code::MachineFailed, "the vmm does not answer")),
            },
            Step::FreezeProcesses => self.ask(FREEZE_TIMEOUT, Question::Freeze(true)).await,
            Step::ThawProcesses => self.ask(FREEZE_TIMEOUT, Question::Freeze(false)).await,
            Step::Flush if !self.agent.has(Capability::Flush) => {
                Err(Error::outdated(&self.shared.read(|rules| rules.name().clone()), Capability::Flush.name()))
            }
            Step::Flush => self.ask(FLUSH_TIMEOUT, Question::Flush).await,
            Step::Save(folder) => self.save(SavedMachine::at(folder), true).await,
            Step::SaveDisk(folder) => self.save(SavedMachine::at(folder), false).await,
            Step::SaveSuspension => self.suspend().await,
            Step::Probe { grace } => self.ask(grace.saturating_add(PROBE_TIMEOUT), Question::Time).await,
            Step::ShutDown { grace } => {
                let question = Question::Shutdown { grace: *grace, main_signal: self.stop_signal };
                self.ask(grace.saturating_add(FLUSH_TIMEOUT), question).await?;
                self.take_back_copies().await;
                self.volumes.iter().try_for_each(|volume| volume.set_dirty(false))?;
                self.check_disk()
            }
            Step::Drain => {
                self.shared.time_limit(DRAIN_TIMEOUT).await;
                tokio::select! {
                    () = self.shared.until(|rules| (!rules.has_recordings()).then_some(())) => {}
                    () = self.shared.time_limit(FLUSH_TIMEOUT) => warn!("some output did not reach the host in time"),
                }
                Ok(())
            }
        }
    }

    async fn take_back_copies(&self) {
        let Some(pod) = &self.pod else { return };
        let taken = tokio::time::timeout(PROBE_TIMEOUT, pod::take_back(&self.agent, pod)).await;
        if let Err(error) = taken.unwrap_or_else(|_| Err(no_answer().into())) {
            warn!(%error, "the termination message is lost");
        }
    }

    /// A flush into a file that has lost its name keeps nothing.
    fn check_disk(&self) -> Result {
        if inode(&self.folder.disk())? == self.disk_inode {
            return Ok(());
        }
        let path = std::path::absolute(self.folder.disk()).unwrap_or(self.folder.disk());
        Err(Error::new(Code::Damaged, format!("{} was deleted or replaced", path.display())))
    }

    async fn ask(&self, timeout: Duration, question: Question) -> Result {
        tokio::select! {
            biased;
            answer = self.agent.ask(question) => Ok(answer.map(drop)?),
            () = self.shared.time_limit(timeout) => Err(no_answer().into()),
        }
    }

    async fn save(&self, to: SavedMachine, with_memory: bool) -> Result {
        self.shared.read(|rules| LedgerFile::save(&to.ledger(), rules.ledger()))?;
        if with_memory {
            self.machine.save(&to).await?;
            self.names.save(&to)?;
        }
        self.shared.journal(|journal| journal.output.save(to.path()))?;
        let disk = self.folder.disk();
        on_thread(move || copy_sparse(&disk, &to.disk())).await
    }

    /// The disks, the ledger and the output stay where they are.
    async fn suspend(&self) -> Result {
        self.check_disk()?;
        let staging = self.folder.stage_suspension()?;
        let saved = SavedMachine::at(staging.path());
        self.machine.save(&saved).await?;
        self.names.save(&saved)?;
        let disks: Vec<_> = self.volumes.iter().map(VolumeFolder::disk).chain([self.folder.disk()]).collect();
        on_thread(move || {
            files::sync_with_entries(saved.path())?;
            // The host gets back what it has cached of them too.
            disks.iter().chain([&saved.memory()]).try_for_each(|path| files::sync_and_evict(path))
        })
        .await?;
        self.shared.read(|rules| self.shared.journal(|journal| journal.sync_ledger(rules.ledger())))?;
        self.folder.publish_suspension(staging)
    }
}

async fn on_thread(work: impl FnOnce() -> Result + Send + 'static) -> Result {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)?
}
