//! What the simulated programs do, which is what everything else is checked against.

use berth_protocol::ProcessId;

/// The first is the main process in some schedules. The last is killed when its one client leaves.
pub const JOBS: usize = 3;
pub const TETHERED_JOB: usize = JOBS - 1;
/// Each job writes this much to each stream, reads this much input, and exits with `STATUS`.
pub const OUTPUT: u64 = 900;
pub const INPUT: u64 = 60;
pub const STATUS: u8 = 7;

/// An error names the invariant that was broken.
pub type Checked = Result<(), &'static str>;

/// Mistakes of the simulated parties, which show that the checks can fail.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    ResumeAtTheOldestByte,
    ForgetTheLedger,
    TakeACutForAnExit,
    WithholdCredit,
}

pub fn check(holds: bool, otherwise: &'static str) -> Checked {
    if holds { Ok(()) } else { Err(otherwise) }
}

pub fn bytes(salt: usize, from: u64, len: u64) -> Vec<u8> {
    (from..from + len).map(|offset| (offset * 31 + offset / 251 + salt as u64) as u8).collect()
}

pub fn id_of(job: usize, has_main: bool) -> ProcessId {
    if job == 0 && has_main { ProcessId::main() } else { job.to_string().parse().unwrap() }
}

pub fn job_of(id: &ProcessId) -> usize {
    if id.is_main() { 0 } else { id.to_string().parse().unwrap() }
}
