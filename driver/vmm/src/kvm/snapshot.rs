//! A stored machine: a state file, and a sparse file with the guest's memory.
//!
//! The state file is a [`Header`], then [`State`] and the CPU's [`Model`] in postcard's encoding. The first release
//! neither writes nor reads the last.

use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::bus::BusState;
use super::working_set::WorkingSet;
use crate::arch::cpu::{self, CpuState, Model};
use crate::arch::cpuid::Cpuid;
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
    /// The host's [`Cpuid::released_words`], by which the first release decides whether it can go on.
    pub cpu_words: Vec<u32>,
    pub memory_bytes: u64,
    pub cpus: Vec<CpuState>,
    pub platform: PlatformState,
    pub bus: BusState,
    pub vsock: VsockState,
    /// The parts of the memory file that hold anything.
    pub extents: Vec<Range<u64>>,
    #[serde(skip)]
    pub model: Option<Model>,
}

impl State {
    pub fn write(&self, mut file: &File) -> Result<(), SnapshotError> {
        let body = postcard::to_stdvec(&(self, &self.model)).map_err(io::Error::other)?;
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
        match postcard::take_from_bytes(body).map_err(|_| SnapshotError::Corrupt)? {
            (state, []) => Ok(state),
            (state, rest) => {
                Ok(Self { model: postcard::from_bytes(rest).map_err(|_| SnapshotError::Corrupt)?, ..state })
            }
        }
    }
}

/// A snapshot that has been read and found whole.
pub struct Snapshot {
    pub(crate) state: State,
    pub(crate) memory: File,
    pub working_set: WorkingSet,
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
        Ok(Self { state, memory: files.memory, working_set: WorkingSet::default() })
    }

    /// Checks that this host's CPU can go on where the snapshot's stopped.
    pub fn check_cpu(&self) -> Result<(), Error> {
        let kvm = kvm_ioctls::Kvm::new().during("open /dev/kvm")?;
        Ok(self.model(&cpu::offered(&kvm)?).map(drop)?)
    }

    /// What its guest is to be shown on a host that offers `host`.
    pub(crate) fn model(&self, host: &Cpuid) -> Result<Model, SnapshotError> {
        let of_release =
            || Some(Model { cpuid: host.with_released_words(&self.state.cpu_words)?, is_of_release: true });
        let model = self.state.model.clone().or_else(of_release).ok_or(SnapshotError::Corrupt)?;
        host.lacks(&model.cpuid).map_or(Ok(model), |what| Err(SnapshotError::UnlikeCpu(what)))
    }

    pub(crate) fn check_shape(&self, vcpus: u8, memory_bytes: u64) -> Result<(), SnapshotError> {
        let fits = self.state.cpus.len() == usize::from(vcpus) && self.state.memory_bytes == memory_bytes;
        if fits { Ok(()) } else { Err(SnapshotError::Corrupt) }
    }
}
