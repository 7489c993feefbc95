//! A line of `processes.jsonl`. The last line for each id counts.

use berth_model::ledger::{Fate, Record};
use berth_model::{Offsets, ProcessId};
use berth_protocol::Exit;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct ProcessRecord {
    id: ProcessId,
    command: Vec<String>,
    fingerprint: u64,
    generation: u64,
    started_at: u64,
    pid: Option<u32>,
    written: Offsets,
    #[serde(with = "FateRecord")]
    fate: Fate,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Fate", rename_all = "snake_case")]
enum FateRecord {
    Running,
    Exited(Exit),
    Lost,
}

impl From<Record> for ProcessRecord {
    fn from(record: Record) -> Self {
        let Record { id, command, fingerprint, generation, started_at, pid, written, fate, in_guest: _ } = record;
        Self { id, command, fingerprint, generation, started_at, pid, written, fate }
    }
}

impl From<ProcessRecord> for Record {
    fn from(record: ProcessRecord) -> Self {
        let ProcessRecord { id, command, fingerprint, generation, started_at, pid, written, fate } = record;
        Self { id, command, fingerprint, generation, started_at, pid, written, fate, in_guest: false }
    }
}
