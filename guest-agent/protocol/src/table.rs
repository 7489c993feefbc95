//! The agent's processes by id, and the memory that their output may take together.

use std::collections::{BTreeMap, HashMap};

use crate::control::ProcessReport;
use crate::exec::{ProcessId, Stream};
use crate::process::Process;

/// How much of each stream is kept, while the sandbox's budget lasts.
pub const KEPT_PER_STREAM: u64 = 8 << 20;

/// Names one process for ever, unlike its id, which may be forgotten and used again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(u64);

#[derive(Debug)]
pub struct Table {
    processes: BTreeMap<Key, (ProcessId, Process)>,
    keys: HashMap<ProcessId, Key>,
    next_key: u64,
    per_stream: u64,
    budget: u64,
    kept: u64,
}

/// The output that a guest with this much memory keeps in all.
pub fn budget_for(memory_bytes: u64) -> u64 {
    (memory_bytes / 8).clamp(20 << 20, 256 << 20)
}

impl Table {
    pub fn new(per_stream: u64, budget: u64) -> Self {
        Self { processes: BTreeMap::new(), keys: HashMap::new(), next_key: 0, per_stream, budget, kept: 0 }
    }

    pub fn find(&self, id: &ProcessId) -> Option<Key> {
        self.keys.get(id).copied()
    }

    pub fn insert(&mut self, id: ProcessId, process: Process) -> Key {
        let key = Key(self.next_key);
        self.next_key += 1;
        self.keys.insert(id.clone(), key);
        self.processes.insert(key, (id, process));
        key
    }

    pub fn get(&mut self, key: Key) -> Option<&mut Process> {
        self.processes.get_mut(&key).map(|(_, process)| process)
    }

    /// Drops a finished process.
    pub fn forget(&mut self, id: &ProcessId) -> Option<Key> {
        let key = self.find(id)?;
        self.get(key)?.exit()?;
        self.keys.remove(id);
        let (_, process) = self.processes.remove(&key)?;
        self.kept -= process.kept(Stream::Stdout) + process.kept(Stream::Stderr);
        Some(key)
    }

    pub fn report(&self, key: Key) -> Option<ProcessReport> {
        let (id, process) = self.processes.get(&key)?;
        Some(ProcessReport { id: id.clone(), pid: process.pid, written: process.written(), exit: process.exit() })
    }

    pub fn reports(&self) -> Vec<ProcessReport> {
        self.processes.keys().filter_map(|key| self.report(*key)).collect()
    }

    pub fn kept(&self) -> u64 {
        self.kept
    }

    pub fn append(&mut self, key: Key, stream: Stream, data: Vec<u8>) {
        let Some((_, process)) = self.processes.get_mut(&key) else { return };
        self.kept += data.len() as u64;
        process.append(stream, data);
        self.kept -= process.trim(stream, self.per_stream);
        if self.kept > self.budget {
            self.make_room();
        }
    }

    /// Finished processes give up their output first, oldest first; then the longest streams are halved.
    fn make_room(&mut self) {
        let goal = self.budget - self.budget / 16;
        for (_, process) in self.processes.values_mut().filter(|(_, process)| process.exit().is_some()) {
            if self.kept <= goal {
                return;
            }
            self.kept -= process.trim(Stream::Stdout, 0) + process.trim(Stream::Stderr, 0);
        }
        let mut keep = self.per_stream;
        while self.kept > goal && keep > 0 {
            keep /= 2;
            for (_, process) in self.processes.values_mut() {
                self.kept -= process.trim(Stream::Stdout, keep) + process.trim(Stream::Stderr, keep);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::exec::{ExitStatus, Position, View};
    use crate::refusal::Refusal;

    const FROM_START: View = View::Follow { from: Position::START, input: false };

    fn started(table: &mut Table, id: &str) -> Key {
        table.insert(id.parse().unwrap(), Process::new(2, false, false))
    }

    #[test]
    fn finished_processes_give_up_their_output_before_running_ones() {
        let mut table = Table::new(100, 160);
        let (running, finished) = (started(&mut table, "running"), started(&mut table, "finished"));
        table.append(finished, Stream::Stdout, vec![0; 90]);
        table.get(finished).unwrap().exited(ExitStatus::default());
        table.append(running, Stream::Stdout, vec![0; 90]);
        assert!(table.get(running).unwrap().attach(FROM_START).is_ok());
        let gone = Refusal::OutputGone { stream: Stream::Stdout, oldest: 90 };
        assert_eq!(table.get(finished).unwrap().attach(FROM_START).unwrap_err(), gone);
    }

    #[test]
    fn many_running_processes_stay_within_the_budget() {
        let mut table = Table::new(100, 400);
        for n in 0..50 {
            let key = started(&mut table, &n.to_string());
            table.append(key, Stream::Stderr, vec![0; 100]);
            assert!(table.kept() <= 400);
        }
    }
}
