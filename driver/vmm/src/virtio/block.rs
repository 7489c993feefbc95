//! virtio-blk on a host file, with flush and discard (virtio 1.2, section 5.2).
//!
//! The guest is never told that a write has failed, because ext4 would drop the data and go on. A write that finds the
//! host's disk full waits, and any other failure of a write or a flush ends the machine.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

use nix::fcntl::{FallocateFlags, fallocate};
use tracing::{debug, warn};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_queue::Queue;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::chain::{self, Chain, Served, Spans};
use super::device::{Device, Identity, Memory, QUEUE_SIZE, Turn};
use crate::error::Error;

const SECTOR: u64 = 512;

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

/// The start of `virtio_blk_req`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct RequestHeader {
    kind: U32,
    reserved: U32,
    sector: U64,
}

/// The start of `virtio_blk_discard_write_zeroes`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Discard {
    sector: U64,
    num_sectors: U32,
}

/// Why a request was not served.
enum Failure {
    Unsupported,
    /// It is cut short, lies beyond the disk, or writes to a read-only one.
    Invalid,
    Read(io::Error),
    Write(io::Error),
    /// Linux may have dropped the pages by then, so that a second try would succeed without them.
    Flush(io::Error),
}

/// A run of whole sectors in a file.
#[derive(Debug)]
pub struct Extent {
    pub file: File,
    pub bytes: Range<u64>,
}

#[derive(Debug)]
pub struct Block {
    /// End to end. A disk that can be written has one.
    extents: Vec<Extent>,
    bytes: u64,
    read_only: bool,
}

impl Device for Block {
    fn identity(&self) -> Identity {
        let config = Config {
            capacity: U64::new(self.bytes / SECTOR),
            // The header and the status take a descriptor each.
            seg_max: U32::new(u32::from(QUEUE_SIZE) - 2),
            max_discard_sectors: U32::new(1 << 22),
            max_discard_seg: U32::new(1),
            discard_sector_alignment: U32::new(8),
            ..Config::default()
        };
        let access =
            if self.read_only { 1 << VIRTIO_BLK_F_RO } else { 1 << VIRTIO_BLK_F_FLUSH | 1 << VIRTIO_BLK_F_DISCARD };
        Identity {
            kind: VIRTIO_ID_BLOCK,
            features: 1 << VIRTIO_BLK_F_SEG_MAX | access,
            queues: 1,
            config: config.as_bytes().into(),
            queue_size: QUEUE_SIZE,
        }
    }

    fn serve(&mut self, memory: &Memory, queues: &mut [Queue]) -> Result<Turn, Error> {
        chain::drain(&mut queues[0], memory, |Chain { readable, mut writable, .. }| {
            let written = writable.len() as u32;
            let data = writable.take(writable.len().saturating_sub(1));
            let Some(status) = self.status_of(readable, data)? else { return Ok(Served::Stalled) };
            writable.fill(&[status as u8]);
            Ok(Served::Wrote(written))
        })
    }
}

impl Block {
    pub fn new(file: File, read_only: bool) -> io::Result<Self> {
        let bytes = 0..file.metadata()?.len() / SECTOR * SECTOR;
        Ok(Self { read_only, ..Self::joined(vec![Extent { file, bytes }]) })
    }

    /// A read-only disk.
    pub fn joined(extents: Vec<Extent>) -> Self {
        Self {
            bytes: extents.iter().map(|extent| extent.bytes.end - extent.bytes.start).sum(),
            extents,
            read_only: true,
        }
    }

    /// The file that has the disk's byte at `offset`, and its bytes from that one to the extent's end.
    fn locate(&self, mut offset: u64) -> Result<(BorrowedFd<'_>, Range<u64>), Failure> {
        for Extent { file, bytes } in &self.extents {
            match offset.checked_sub(bytes.end - bytes.start) {
                Some(further) => offset = further,
                None => return Ok((file.as_fd(), bytes.start + offset..bytes.end)),
            }
        }
        Err(Failure::Invalid)
    }

    /// `None` if the request has to wait for room.
    fn status_of(&self, from_guest: Spans<'_>, to_guest: Spans<'_>) -> Result<Option<u32>, Error> {
        let status = match self.execute(from_guest, to_guest) {
            Ok(()) => VIRTIO_BLK_S_OK,
            Err(Failure::Unsupported) => VIRTIO_BLK_S_UNSUPP,
            Err(Failure::Invalid) => {
                debug!("refused an invalid disk request");
                VIRTIO_BLK_S_IOERR
            }
            Err(Failure::Read(error)) => {
                warn!(%error, "cannot read a disk, and the guest gets an I/O error");
                VIRTIO_BLK_S_IOERR
            }
            Err(Failure::Write(error)) if matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT)) => {
                return Ok(None);
            }
            Err(Failure::Write(source)) => return Err(Error::Host { action: "write the sandbox's disk", source }),
            Err(Failure::Flush(source)) => return Err(Error::Host { action: "flush the sandbox's disk", source }),
        };
        Ok(Some(status))
    }

    fn execute(&self, mut from_guest: Spans<'_>, to_guest: Spans<'_>) -> Result<(), Failure> {
        let header: RequestHeader = from_guest.take_value().ok_or(Failure::Invalid)?;
        let sector = header.sector.get();

        match header.kind.get() {
            VIRTIO_BLK_T_IN => {
                self.transfer(sector, to_guest, Failure::Read, |data, file, at| data.read_from(file, Some(at)))
            }
            VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_DISCARD if self.read_only => Err(Failure::Invalid),
            VIRTIO_BLK_T_OUT => {
                self.transfer(sector, from_guest, Failure::Write, |data, file, at| data.write_to(file, Some(at)))
            }
            VIRTIO_BLK_T_FLUSH => {
                self.extents.iter().try_for_each(|extent| extent.file.sync_data()).map_err(Failure::Flush)
            }
            VIRTIO_BLK_T_DISCARD => self.discard(&from_guest.take_value().ok_or(Failure::Invalid)?),
            _ => Err(Failure::Unsupported),
        }
    }

    fn transfer(
        &self,
        sector: u64,
        mut data: Spans<'_>,
        failure: fn(io::Error) -> Failure,
        step: impl Fn(&Spans<'_>, BorrowedFd<'_>, u64) -> io::Result<usize>,
    ) -> Result<(), Failure> {
        let mut offset = self.offset(sector, data.len() as u64)?;
        while !data.is_empty() {
            let (file, mut bytes) = self.locate(offset)?;
            let mut part = data.take(data.len().min((bytes.end - bytes.start) as usize));
            offset += part.len() as u64;
            while !part.is_empty() {
                let count = step(&part, file, bytes.start).map_err(failure)?;
                if count == 0 {
                    return Err(failure(io::ErrorKind::UnexpectedEof.into()));
                }
                part.take(count);
                bytes.start += count as u64;
            }
        }
        Ok(())
    }

    fn discard(&self, range: &Discard) -> Result<(), Failure> {
        let len = u64::from(range.num_sectors.get()) * SECTOR;
        let offset = self.offset(range.sector.get(), len)?;
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        // A discard is a hint, so a host file system that cannot punch holes is no error.
        if let Err(error) = fallocate(self.locate(0)?.0, punch, offset as i64, len as i64) {
            debug!(%error, "kept blocks that the guest had discarded");
        }
        Ok(())
    }

    /// Where `sector` begins, if `len` bytes from there are on the disk.
    fn offset(&self, sector: u64, len: u64) -> Result<u64, Failure> {
        match sector.checked_mul(SECTOR) {
            Some(offset) if offset.checked_add(len).is_some_and(|end| end <= self.bytes) => Ok(offset),
            _ => Err(Failure::Invalid),
        }
    }
}
