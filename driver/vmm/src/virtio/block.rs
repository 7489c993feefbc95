//! virtio-blk on a host file, with flush and discard (virtio 1.2, section 5.2).

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use nix::fcntl::{FallocateFlags, fallocate};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_queue::Queue;

use super::chain::{self, Chain, Spans};
use super::{Identity, QUEUE_SIZE};
use crate::Memory;

const SECTOR: u64 = 512;

#[derive(Debug)]
pub struct Block {
    file: File,
    bytes: u64,
    read_only: bool,
}

impl Block {
    pub fn new(file: File, read_only: bool) -> io::Result<Self> {
        Ok(Self { bytes: file.metadata()?.len() / SECTOR * SECTOR, file, read_only })
    }

    pub fn identity(&self) -> Identity {
        let mut config = vec![0; 60];
        config[..8].copy_from_slice(&(self.bytes / SECTOR).to_le_bytes());
        // seg_max, then max_discard_sectors, max_discard_seg and discard_sector_alignment.
        for (offset, value) in [(12, u32::from(QUEUE_SIZE) - 2), (36, 1 << 22), (40, 1), (44, 8)] {
            config[offset..offset + 4].copy_from_slice(&value.to_le_bytes());
        }
        let access =
            if self.read_only { 1 << VIRTIO_BLK_F_RO } else { 1 << VIRTIO_BLK_F_FLUSH | 1 << VIRTIO_BLK_F_DISCARD };
        Identity { kind: VIRTIO_ID_BLOCK, features: 1 << VIRTIO_BLK_F_SEG_MAX | access, queues: 1, config }
    }

    /// Serves every waiting request. Tells whether to interrupt the guest.
    pub fn turn(&self, memory: &Memory, queue: &mut Queue) -> Result<bool, virtio_queue::Error> {
        chain::drain(queue, memory, |Chain { readable, mut writable, .. }| {
            let written = writable.len() as u32;
            let data = writable.take(writable.len().saturating_sub(1));
            writable.fill(&[self.serve(readable, data).unwrap_or(VIRTIO_BLK_S_IOERR) as u8]);
            written
        })
    }

    /// The status of one request; `None` for any failure.
    fn serve(&self, mut from_guest: Spans<'_>, to_guest: Spans<'_>) -> Option<u32> {
        let kind = u64::from_le_bytes(from_guest.take_array()?) as u32;
        let sector = u64::from_le_bytes(from_guest.take_array()?);
        let file = self.file.as_fd();
        match kind {
            VIRTIO_BLK_T_IN => self.transfer(sector, to_guest, |data, at| data.read_from(file, Some(at)))?,
            VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_DISCARD if self.read_only => return None,
            VIRTIO_BLK_T_OUT => self.transfer(sector, from_guest, |data, at| data.write_to(file, Some(at)))?,
            VIRTIO_BLK_T_FLUSH => self.file.sync_data().ok()?,
            VIRTIO_BLK_T_DISCARD => {
                let sector = u64::from_le_bytes(from_guest.take_array()?);
                let len = u64::from(u32::from_le_bytes(from_guest.take_array()?)) * SECTOR;
                let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
                // A discard is a hint, so a host file system that cannot punch holes is no error.
                let _ = fallocate(file, punch, self.offset(sector, len)? as i64, len as i64);
            }
            _ => return Some(VIRTIO_BLK_S_UNSUPP),
        }
        Some(VIRTIO_BLK_S_OK)
    }

    fn transfer(
        &self,
        sector: u64,
        mut data: Spans<'_>,
        step: impl Fn(&Spans<'_>, u64) -> io::Result<usize>,
    ) -> Option<()> {
        let mut offset = self.offset(sector, data.len() as u64)?;
        while !data.is_empty() {
            let count = step(&data, offset).ok().filter(|count| *count > 0)?;
            data.take(count);
            offset += count as u64;
        }
        Some(())
    }

    /// Where `sector` begins, if `len` bytes from there are on the disk.
    fn offset(&self, sector: u64, len: u64) -> Option<u64> {
        sector.checked_mul(SECTOR).filter(|offset| offset.checked_add(len).is_some_and(|end| end <= self.bytes))
    }
}
