//! A stored machine: a state file, and a sparse file with the guest's memory.
//!
//! The state file is the magic `BERTHVM\n`, the format version and a CRC-32 of the rest (both 32 bits,
//! little-endian), then [`State`] in postcard's encoding.

use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;

use kvm_bindings::kvm_irqchip;
use serde::{Deserialize, Serialize};

use super::bus::BusState;
use super::cpu::CpuState;
use crate::virtio::vsock::VsockState;

const MAGIC: &[u8] = b"BERTHVM\n";
const VERSION: u32 = 1;
const MAX_STATE: u64 = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("the snapshot has format {0}, and this berth reads format {VERSION}; upgrade berth")]
    Version(u32),
    #[error("the snapshot's state is corrupt; remove it and take another")]
    Corrupt,
    #[error("the snapshot's memory file is truncated; remove it and take another")]
    Truncated,
    #[error("the snapshot was taken on an unlike CPU; restore it on the host that took it")]
    UnlikeCpu,
    #[error("the snapshot's files failed: {0}")]
    Io(#[from] io::Error),
}

#[derive(Debug)]
pub struct SnapshotFiles {
    pub state: File,
    pub memory: File,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct State {
    pub cpu_model: Vec<u32>,
    pub memory_bytes: u64,
    pub cpus: Vec<CpuState>,
    pub irqchips: [kvm_irqchip; 3],
    pub clock: u64,
    pub bus: BusState,
    pub vsock: VsockState,
    /// The parts of the memory file that hold anything.
    pub extents: Vec<Range<u64>>,
}

impl State {
    pub fn write(&self, mut file: &File) -> Result<(), SnapshotError> {
        let body = postcard::to_stdvec(self).map_err(io::Error::other)?;
        Ok(file.write_all(&[MAGIC, &VERSION.to_le_bytes(), &crc32fast::hash(&body).to_le_bytes(), &body].concat())?)
    }

    fn parse(bytes: &[u8]) -> Result<Self, SnapshotError> {
        let (version, rest) =
            bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk).ok_or(SnapshotError::Corrupt)?;
        if u32::from_le_bytes(*version) != VERSION {
            return Err(SnapshotError::Version(u32::from_le_bytes(*version)));
        }
        let checked = rest.split_first_chunk().filter(|(sum, body)| u32::from_le_bytes(**sum) == crc32fast::hash(body));
        checked.and_then(|(_, body)| postcard::from_bytes(body).ok()).ok_or(SnapshotError::Corrupt)
    }
}

/// A snapshot that has been read and found whole.
pub struct Snapshot {
    pub(crate) state: State,
    pub(crate) memory: File,
}

impl std::fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Snapshot").field("memory_bytes", &self.state.memory_bytes).finish_non_exhaustive()
    }
}

impl Snapshot {
    pub fn open(files: SnapshotFiles) -> Result<Self, SnapshotError> {
        let mut bytes = Vec::with_capacity(32 << 10);
        files.state.take(MAX_STATE).read_to_end(&mut bytes)?;
        let state = State::parse(&bytes)?;
        if files.memory.metadata()?.len() != state.memory_bytes {
            return Err(SnapshotError::Truncated);
        }
        Ok(Self { state, memory: files.memory })
    }

    /// Checks that this host's CPU can go on where the snapshot's stopped.
    pub fn check_cpu(&self) -> Result<(), crate::Error> {
        let kvm = crate::During::during(kvm_ioctls::Kvm::new(), "open /dev/kvm")?;
        let model = super::cpu::model(&super::cpu::supported(&kvm)?);
        Ok(self.check_fit(&model, self.state.cpus.len() as u8, self.state.memory_bytes)?)
    }

    pub(crate) fn check_fit(&self, cpu_model: &[u32], vcpus: u8, memory_bytes: u64) -> Result<(), SnapshotError> {
        if self.state.cpu_model != cpu_model {
            return Err(SnapshotError::UnlikeCpu);
        }
        let fits = self.state.cpus.len() == usize::from(vcpus) && self.state.memory_bytes == memory_bytes;
        if fits { Ok(()) } else { Err(SnapshotError::Corrupt) }
    }
}
