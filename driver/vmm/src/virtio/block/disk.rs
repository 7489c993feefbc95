//! What one request does to a disk's files.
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
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use crate::error::Error;
use crate::virtio::Memory;
use crate::virtio::chain::{KeptChain, Spans};

pub const SECTOR: u64 = 512;

/// Whether a request may wait for the host's own disk.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Yes,
    No,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// With the count of bytes for the guest.
    Answered(u32),
    WouldWait,
    NoRoom,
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
    WouldWait,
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
pub struct Disk {
    /// End to end. A disk that can be written has one.
    extents: Vec<Extent>,
    pub bytes: u64,
    pub read_only: bool,
}

impl Disk {
    pub fn new(extents: Vec<Extent>, read_only: bool) -> Self {
        Self { bytes: extents.iter().map(|extent| extent.bytes.end - extent.bytes.start).sum(), extents, read_only }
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

    pub fn serve(&self, memory: &Memory, chain: &KeptChain, wait: Wait) -> Result<Outcome, Error> {
        let (from_guest, mut to_guest) = (Spans::of(memory, &chain.readable)?, Spans::of(memory, &chain.writable)?);
        let written = to_guest.len() as u32;
        let data = to_guest.take(to_guest.len().saturating_sub(1));
        let status = match self.execute(from_guest, data, wait) {
            Ok(()) => VIRTIO_BLK_S_OK,
            Err(Failure::WouldWait) => return Ok(Outcome::WouldWait),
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
                return Ok(Outcome::NoRoom);
            }
            Err(Failure::Write(source)) => return Err(Error::Host { action: "write the sandbox's disk", source }),
            Err(Failure::Flush(source)) => return Err(Error::Host { action: "flush the sandbox's disk", source }),
        };
        to_guest.fill(&[status as u8]);
        Ok(Outcome::Answered(written))
    }

    fn execute(&self, mut from_guest: Spans<'_>, to_guest: Spans<'_>, wait: Wait) -> Result<(), Failure> {
        let header: RequestHeader = from_guest.take_value().ok_or(Failure::Invalid)?;
        let sector = header.sector.get();

        match header.kind.get() {
            VIRTIO_BLK_T_IN if wait == Wait::No => match self.transfer(sector, to_guest, Failure::Read, read_cached) {
                Err(Failure::Read(error)) if error.kind() == io::ErrorKind::WouldBlock => Err(Failure::WouldWait),
                read => read,
            },
            VIRTIO_BLK_T_IN => {
                self.transfer(sector, to_guest, Failure::Read, |data, file, at| data.read_from(file, Some(at)))
            }
            VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_DISCARD if self.read_only => Err(Failure::Invalid),
            VIRTIO_BLK_T_OUT => {
                self.transfer(sector, from_guest, Failure::Write, |data, file, at| data.write_to(file, Some(at)))
            }
            VIRTIO_BLK_T_FLUSH if wait == Wait::No => Err(Failure::WouldWait),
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

/// A file system that cannot tell what it has cached, such as tmpfs, is simply read.
fn read_cached(data: &Spans<'_>, file: BorrowedFd<'_>, offset: u64) -> io::Result<usize> {
    match data.read_without_waiting(file, offset) {
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => data.read_from(file, Some(offset)),
        // Linux 5.9 and 5.10 say that, too, of what they have not cached.
        Ok(0) => Err(io::ErrorKind::WouldBlock.into()),
        read => read,
    }
}
