//! A stored machine: a state file, and a sparse file with the guest's memory.
//!
//! The state file is a [`Header`], then [`State`] in postcard's encoding.

use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::bus::BusState;
use crate::arch::cpu::{CpuState, Features};
use crate::arch::platform::PlatformState;
use crate::error::{During, Error, SnapshotError};
use crate::virtio::vsock::VsockState;

const MAGIC: [u8; 8] = *b"BERTHVM\n";
const VERSION: u32 = 1;
const MAX_STATE: u64 = 4 << 20;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U32,
    /// The CRC-32 of all that follows.
    checksum: U32,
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
    pub platform: PlatformState,
    pub bus: BusState,
    pub vsock: VsockState,
    /// The parts of the memory file that hold anything.
    pub extents: Vec<Range<u64>>,
}

impl State {
    pub fn write(&self, mut file: &File) -> Result<(), SnapshotError> {
        let body = postcard::to_stdvec(self).map_err(io::Error::other)?;
        let header = Header { magic: MAGIC, version: U32::new(VERSION), checksum: U32::new(crc32fast::hash(&body)) };
        Ok(file.write_all(&[header.as_bytes(), &body].concat())?)
    }

    fn parse(bytes: &[u8]) -> Result<Self, SnapshotError> {
        let (header, body) = Header::read_from_prefix(bytes).map_err(|_| SnapshotError::Corrupt)?;
        if header.magic != MAGIC {
            return Err(SnapshotError::Corrupt);
        }
        if header.version != VERSION {
            return Err(SnapshotError::Version(header.version.get()));
        }
        if header.checksum != crc32fast::hash(body) {
            return Err(SnapshotError::Corrupt);
        }
        postcard::from_bytes(body).map_err(|_| SnapshotError::Corrupt)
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
    pub fn check_cpu(&self) -> Result<(), Error> {
        let kvm = kvm_ioctls::Kvm::new().during("open /dev/kvm")?;
        let model = Features::of(&kvm)?.model();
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
