//! All that each process has started. That is its cgroup, which is remembered past its exit while anything is in it.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use berth_protocol::{Capability, Code, Notice, ProcessId, Refusal, TaskReport};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use crate::cgroup::{Cgroup, Table};
use crate::children::Children;
use crate::outbox::Outbox;
use crate::tasks;

const KILLED_WITHIN: Duration = Duration::from_secs(30);
/// So that the list fits into a frame.
const MAX_LISTED: usize = 4096;

struct Tree {
    process: ProcessId,
    cgroup: Arc<Cgroup>,
    has_exited: bool,
}

#[derive(Default)]
struct State {
    /// By the name of the cgroup.
    trees: HashMap<String, Tree>,
    reported_kills: u64,
}

pub struct Trees {
    state: Mutex<State>,
    children: Arc<Children>,
    outbox: Arc<Outbox>,
}

impl Trees {
    pub fn new(children: Arc<Children>, outbox: Arc<Outbox>) -> Self {
        Self { state: Mutex::default(), children, outbox }
    }

    pub fn add(&self, process: ProcessId, cgroup: Arc<Cgroup>) {
        self.state.lock().trees.insert(cgroup.name().into(), Tree { process, cgroup, has_exited: false });
    }

    /// The process of `cgroup` has exited. Those that have left nothing behind are forgotten.
    pub fn exited(&self, cgroup: &Cgroup) {
        let mut state = self.state.lock();
        let Some(tree) = state.trees.get_mut(cgroup.name()) else { return };
        tree.has_exited = true;
        if !cgroup.is_populated() {
            state.trees.remove(cgroup.name());
            return;
        }
        self.children.fit_memory_limit(cgroup);
        // Only another leftover pays for looking at the earlier ones.
        let empty: Vec<_> = state.trees.extract_if(|_, tree| tree.has_exited && !tree.cgroup.is_populated()).collect();
        for (_, tree) in empty {
            self.children.release(tree.cgroup);
        }
    }

    pub fn tasks(&self) -> io::Result<Vec<TaskReport>> {
        let mut reports = Vec::new();
        for task in tasks::list(MAX_LISTED)? {
            let state = self.state.lock();
            reports.push(match state.trees.get(&task.cgroup) {
                Some(tree) => {
                    TaskReport { process: Some(tree.process.clone()), is_leftover: tree.has_exited, ..task.report }
                }
                None => task.report,
            });
        }
        Ok(reports)
    }

    pub async fn signal(&self, process: &ProcessId, signal: i32) -> Result<(), Refusal> {
        let failed = |error| Refusal::new(Code::GuestFailed, format!("cannot signal all of {process}: {error}"));
        let cgroups: Vec<_> = {
            let state = self.state.lock();
            state.trees.values().filter(|tree| tree.process == *process).map(|tree| tree.cgroup.clone()).collect()
        };
        let mut result = Ok(());
        for cgroup in cgroups {
            let name = cgroup.name().to_owned();
            let sent = match signal {
                libc::SIGKILL => kill(&cgroup).await,
                _ => {
                    spawn_blocking(move || tasks::signal(&name, signal)).await.unwrap_or_else(|error| Err(error.into()))
                }
            };
            result = result.and(sent);
            self.children.release(cgroup);
        }
        result.map_err(failed)
    }

    /// Tells the keeper of each kill for memory.
    pub async fn watch_memory(self: Arc<Self>, events: Table) -> io::Error {
        let mut total = 0;
        loop {
            total = match events.until("oom_kill", |kills| kills > total).await {
                Ok(kills) => kills,
                Err(error) => return error,
            };
            let cgroups: Vec<_> = self.state.lock().trees.values().map(|tree| tree.cgroup.clone()).collect();
            for cgroup in cgroups {
                self.report_kills(&cgroup);
            }
            // The rest were in SSH sessions without a name.
            let mut state = self.state.lock();
            let others = total.saturating_sub(state.reported_kills);
            self.report(&mut state, None, others);
        }
    }

    pub fn report_kills(&self, cgroup: &Cgroup) {
        let mut state = self.state.lock();
        if let Some(tree) = state.trees.get(cgroup.name()) {
            let process = tree.process.clone();
            self.report(&mut state, Some(process), cgroup.take_kills());
        }
    }

    fn report(&self, state: &mut State, process: Option<ProcessId>, kills: u64) {
        state.reported_kills += kills;
        if kills > 0 && self.outbox.keeper_has(Capability::ProcessTrees) {
            self.outbox.notify(Notice::OutOfMemory { process, kills });
        }
    }
}

async fn kill(cgroup: &Cgroup) -> io::Result<()> {
    if !cgroup.is_populated() {
        return Ok(());
    }
    cgroup.kill();
    tokio::time::timeout(KILLED_WITHIN, cgroup.emptied()).await.map_err(|_| io::Error::other("some outlive SIGKILL"))?
}
