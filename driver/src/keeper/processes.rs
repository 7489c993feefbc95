//! The ledger of processes, and the file that keeps it across generations.

use std::path::PathBuf;
use std::time::SystemTime;

use berth_protocol::channel::clip;
use berth_protocol::control::ProcessReport;
use berth_protocol::ledger::{Fate, Ledger, Record, Route};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Keeper;
use crate::sandbox::folder::Folder;
use crate::sandbox::history;
use crate::stored::{self, Log};
use crate::{Happening, ProcessId, ProcessInfo, ProcessSpec, Refusal, Result};

/// The file is rewritten once it has grown by this much.
const SLACK: u64 = 4 << 20;
/// How much of a command is kept for people to read.
const SHOWN_COMMAND: usize = 512;

struct Stored {
    ledger: Ledger,
    path: PathBuf,
    file: Log,
    rewritten_len: u64,
}

impl Stored {
    fn encode(&self) -> Result<Vec<u8>> {
        Ok(self.ledger.records().into_iter().map(stored::encode).collect::<Result<Vec<_>, _>>()?.concat())
    }

    fn rewrite(&mut self) -> Result {
        stored::replace(&self.path, &self.encode()?, false)?;
        self.file = Log::open(self.path.clone(), u64::MAX)?;
        self.rewritten_len = self.file.len();
        Ok(())
    }

    fn store(&mut self, id: &ProcessId) -> Result {
        match self.ledger.get(id) {
            Some(record) if self.file.len() < self.rewritten_len + SLACK => self.file.append(&stored::encode(record)?),
            _ => self.rewrite(),
        }
    }
}

pub struct Processes {
    stored: Mutex<Stored>,
    ended: Notify,
    /// Held while the main process's output is being written to the host.
    pub recording: tokio::sync::Mutex<()>,
}

impl Processes {
    pub fn load(folder: &Folder) -> Result<Self> {
        let stored = Stored {
            ledger: history::load(folder)?,
            path: folder.ledger(),
            file: Log::open(folder.ledger(), u64::MAX)?,
            rewritten_len: 0,
        };
        Ok(Self { stored: Mutex::new(stored), ended: Notify::new(), recording: Default::default() })
    }

    pub fn get(&self, id: &ProcessId) -> Option<Record> {
        self.stored.lock().ledger.get(id).cloned()
    }

    pub fn list(&self) -> Vec<ProcessInfo> {
        self.stored.lock().ledger.records().into_iter().map(Into::into).collect()
    }

    pub fn running(&self) -> usize {
        self.stored.lock().ledger.running()
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        self.stored.lock().encode()
    }

    pub fn route(&self, id: &ProcessId) -> Result<Route, Refusal> {
        self.stored.lock().ledger.route(id)
    }

    /// Records a start before it is sent. If a `durable` one cannot be stored it is refused, lest it run twice.
    pub fn admit(&self, id: &ProcessId, spec: &ProcessSpec, generation: u64, durable: bool) -> Result<Route, Refusal> {
        let digest = ring::digest::digest(&ring::digest::SHA256, spec.argv.join("\0").as_bytes());
        let fingerprint = digest.as_ref().iter().take(8).fold(0, |sum, byte| sum << 8 | u64::from(*byte));
        let shown = spec.argv.iter().scan(SHOWN_COMMAND, |room, word| {
            let word = (*room > 0).then(|| clip(word, *room))?;
            *room = room.saturating_sub(word.len() + 4);
            Some(word.to_owned())
        });
        let started_at = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let (command, written) = (shown.collect(), Default::default());
        let record = Record {
            id: id.clone(),
            command,
            fingerprint,
            generation,
            started_at,
            pid: None,
            written,
            fate: Fate::Running,
            in_guest: true,
        };
        let mut stored = self.stored.lock();
        let route = stored.ledger.admit(record)?;
        if route == Route::New
            && let Err(error) = stored.store(id)
            && durable
        {
            stored.ledger.remove(id);
            return Err(Refusal::Other(format!("cannot record the process: {error}; make room under BERTH_HOME")));
        }
        Ok(route)
    }

    /// Frees an id.
    pub fn withdraw(&self, id: &ProcessId) {
        let mut stored = self.stored.lock();
        if stored.ledger.get(id).is_some() {
            stored.ledger.remove(id);
            let _ = stored.rewrite();
        }
    }

    pub fn update(&self, keeper: &Keeper, report: &ProcessReport) {
        let mut stored = self.stored.lock();
        if let Some(ended) = stored.ledger.update(report).map(ProcessInfo::from) {
            let _ = stored.store(&report.id);
            keeper.log(Happening::ProcessEnded(ended));
            self.ended.notify_waiters();
        }
    }

    pub fn evict(&self) -> Option<ProcessId> {
        self.stored.lock().ledger.evict()
    }

    /// The guest has just `present`; every other running process is lost.
    pub fn reconcile(&self, keeper: &Keeper, present: &[ProcessReport]) {
        let mut stored = self.stored.lock();
        let running: Vec<_> = stored
            .ledger
            .records()
            .into_iter()
            .filter(|record| record.fate == Fate::Running)
            .map(|record| record.id.clone())
            .collect();
        stored.ledger.reconcile(present);
        for id in running {
            if let Some(ended) =
                stored.ledger.get(&id).filter(|record| record.fate != Fate::Running).map(ProcessInfo::from)
            {
                let _ = stored.store(&id);
                keeper.log(Happening::ProcessEnded(ended));
            }
        }
    }

    pub async fn main_exit(&self) -> crate::ExitStatus {
        loop {
            let ended = self.ended.notified();
            if let Some(Record { fate: Fate::Exited(exit), .. }) = self.get(&ProcessId::main()) {
                return exit.status;
            }
            ended.await;
        }
    }

    pub async fn main_recorded(&self) {
        drop(self.recording.lock().await);
    }
}
