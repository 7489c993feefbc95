//! virtio-blk on a host file, with flush and discard (virtio 1.2, section 5.2).
//!
//! Writes, and reads of what the host has cached, are served at once. A flush or any other read gets a thread, so that
//! it holds up no request behind it.

mod background;
mod disk;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_queue::{Queue, QueueOwnedT, QueueT};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{Immutable, IntoBytes};

use self::background::Background;
pub use self::disk::Extent;
use self::disk::{Disk, Outcome, SECTOR, Wait};
use super::chain;
use super::device::{Device, Identity, Memory, QUEUE_SIZE, Turn};
use crate::error::Error;

/// `virtio_blk_config`. The fields of features that are not offered are left as bytes.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct Config {
    capacity: U64,
    size_max: U32,
    seg_max: U32,
    geometry_to_num_queues: [u8; 20],
    max_discard_sectors: U32,
    max_discard_seg: U32,
    discard_sector_alignment: U32,
    write_zeroes: [u8; 12],
}

#[derive(Debug)]
pub struct Block {
    disk: Arc<Disk>,
    background: Background,
}

impl Block {
    pub fn new(file: File, read_only: bool) -> io::Result<Self> {
        let bytes = 0..file.metadata()?.len() / SECTOR * SECTOR;
        Self::of(Disk::new(vec![Extent { file, bytes }], read_only))
    }

    /// A read-only disk.
    pub fn joined(extents: Vec<Extent>) -> io::Result<Self> {
        Self::of(Disk::new(extents, true))
    }

    fn of(disk: Disk) -> io::Result<Self> {
        Ok(Self { disk: Arc::new(disk), background: Background::new()? })
    }
}

impl Device for Block {
    fn identity(&self) -> Identity {
        let config = Config {
            capacity: U64::new(self.disk.bytes / SECTOR),
            // The header and the status take a descriptor each.
            seg_max: U32::new(u32::from(QUEUE_SIZE) - 2),
            max_discard_sectors: U32::new(1 << 22),
            max_discard_seg: U32::new(1),
            discard_sector_alignment: U32::new(8),
            ..Config::default()
        };
        let access = if self.disk.read_only {
            1 << VIRTIO_BLK_F_RO
        } else {
            1 << VIRTIO_BLK_F_FLUSH | 1 << VIRTIO_BLK_F_DISCARD
        };
        Identity {
            kind: VIRTIO_ID_BLOCK,
            features: 1 << VIRTIO_BLK_F_SEG_MAX | access,
            queues: 1,
            config: config.as_bytes().into(),
            queue_size: QUEUE_SIZE,
        }
    }

    fn wakes_on(&self) -> Option<BorrowedFd<'_>> {
        Some(self.background.as_fd())
    }

    fn activate(&mut self) {
        self.background.forget();
    }

    fn settle(&mut self) -> bool {
        self.background.wait()
    }

    fn serve(&mut self, memory: &Memory, queues: &mut [Queue]) -> Result<Turn, Error> {
        let queue = &mut queues[0];
        let mut used = self.background.take_answered()?;
        let mut stalled = false;
        // The guest gets no chain back before the end, so an honest one cannot keep this loop going.
        while used.len() <= usize::from(queue.size())
            && !self.background.is_full()
            && let Some(chain) = chain::keep_or_arm(queue, memory)?
        {
            match self.disk.serve(memory, &chain, Wait::No)? {
                Outcome::Answered(written) => used.push((chain.head, written)),
                Outcome::WouldWait => used.extend(self.background.begin(&self.disk, memory, chain)?),
                // It stays in the queue, and so do those behind it.
                Outcome::NoRoom => {
                    queue.go_to_previous_position();
                    stalled = true;
                    break;
                }
            }
        }
        Ok(Turn { interrupt: chain::give_back(queue, memory, &used)?, more: false, stalled })
    }
}
