//! Descriptor chains as runs of bytes, however the guest has laid them out.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use smallvec::SmallVec;
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Error, Queue, QueueOwnedT, QueueT};
use vm_memory::{GuestAddress, GuestMemoryBackend, VolatileSlice};
use zerocopy::{FromBytes, IntoBytes};

use super::device::Memory;

/// Guest memory that counts as one run of bytes.
#[derive(Debug, Default)]
pub struct Spans<'m> {
    /// A vsock packet has one or two, and then costs no allocation.
    slices: SmallVec<[VolatileSlice<'m>; 2]>,
    len: usize,
}

#[derive(Debug)]
pub struct Chain<'m> {
    pub head: u16,
    pub descriptors: usize,
    pub readable: Spans<'m>,
    pub writable: Spans<'m>,
}

/// Shows `visit` each descriptor of the next available chain, and returns its head.
fn walk_next(
    queue: &mut Queue,
    memory: &Memory,
    mut visit: impl FnMut(Descriptor) -> Result<(), Error>,
) -> Result<Option<u16>, Error> {
    let Some(descriptors) = queue.iter(memory)?.next() else { return Ok(None) };
    let head = descriptors.head_index();
    for (index, descriptor) in descriptors.enumerate() {
        if index >= usize::from(queue.max_size()) {
            return Err(Error::InvalidChain);
        }
        visit(descriptor)?;
    }
    Ok(Some(head))
}

/// The next available chain. One that points outside guest memory is an error.
pub fn pop<'m>(queue: &mut Queue, memory: &'m Memory) -> Result<Option<Chain<'m>>, Error> {
    let (mut descriptors, mut readable, mut writable) = (0, Spans::default(), Spans::default());
    let head = walk_next(queue, memory, |descriptor| {
        descriptors += 1;
        let spans = if descriptor.is_write_only() { &mut writable } else { &mut readable };
        spans.push_range(memory, descriptor.addr(), descriptor.len())
    })?;
    Ok(head.map(|head| Chain { head, descriptors, readable, writable }))
}

/// As [`pop`], but if the queue is empty the guest is asked to kick when that changes.
pub fn pop_or_arm<'m>(queue: &mut Queue, memory: &'m Memory) -> Result<Option<Chain<'m>>, Error> {
    or_arm(queue, memory, pop)
}

fn or_arm<'m, T>(
    queue: &mut Queue,
    memory: &'m Memory,
    pop: impl Fn(&mut Queue, &'m Memory) -> Result<Option<T>, Error>,
) -> Result<Option<T>, Error> {
    match pop(queue, memory)? {
        None if queue.enable_notification(memory)? => pop(queue, memory),
        chain => Ok(chain),
    }
}

/// Pieces of guest memory by address and length, which unlike [`Spans`] can be kept from one turn to the next.
pub type Ranges = SmallVec<[(GuestAddress, u32); 4]>;

#[derive(Debug)]
pub struct KeptChain {
    pub head: u16,
    pub readable: Ranges,
    pub writable: Ranges,
}

fn pop_ranges(queue: &mut Queue, memory: &Memory) -> Result<Option<KeptChain>, Error> {
    let (mut readable, mut writable) = (Ranges::new(), Ranges::new());
    let head = walk_next(queue, memory, |descriptor| {
        let ranges = if descriptor.is_write_only() { &mut writable } else { &mut readable };
        ranges.push((descriptor.addr(), descriptor.len()));
        Ok(())
    })?;
    Ok(head.map(|head| KeptChain { head, readable, writable }))
}

/// As [`pop_or_arm`], for a chain that is used later.
pub fn keep_or_arm(queue: &mut Queue, memory: &Memory) -> Result<Option<KeptChain>, Error> {
    or_arm(queue, memory, pop_ranges)
}

/// Takes each chain's head and the count of bytes that it has for the guest. Tells whether an interrupt is due.
pub fn give_back(queue: &mut Queue, memory: &Memory, used: &[(u16, u32)]) -> Result<bool, Error> {
    used.iter().try_for_each(|(head, written)| queue.add_used(memory, *head, *written))?;
    Ok(!used.is_empty() && queue.needs_notification(memory)?)
}

impl<'m> Spans<'m> {
    /// A range outside guest memory is an error.
    pub fn of(memory: &'m Memory, ranges: &Ranges) -> Result<Self, Error> {
        let mut spans = Self::default();
        for (address, len) in ranges {
            spans.push_range(memory, *address, *len)?;
        }
        Ok(spans)
    }

    pub fn with_capacity(slices: usize) -> Self {
        Self { slices: SmallVec::with_capacity(slices), len: 0 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn slices(&self) -> impl Iterator<Item = &VolatileSlice<'m>> {
        self.slices.iter()
    }

    fn push(&mut self, slice: VolatileSlice<'m>) {
        self.len += slice.len();
        self.slices.push(slice);
    }

    fn push_range(&mut self, memory: &'m Memory, address: GuestAddress, len: u32) -> Result<(), Error> {
        for slice in memory.get_slices(address, len as usize) {
            self.push(slice.map_err(Error::GuestMemory)?);
        }
        Ok(())
    }

    pub fn append(&mut self, other: Self) {
        self.slices.extend_from_slice(&other.slices);
        self.len += other.len;
    }

    /// Splits off the first `count` bytes, or all if there are fewer.
    pub fn take(&mut self, count: usize) -> Self {
        if count >= self.len {
            return std::mem::take(self);
        }
        let (mut front, mut whole) = (Self::default(), 0);
        while front.len < count
            && let Some(slice) = self.slices.get_mut(whole)
        {
            match slice.split_at(count - front.len) {
                Ok((first, rest)) if !rest.is_empty() => {
                    front.push(first);
                    *slice = rest;
                }
                _ => {
                    front.push(*slice);
                    whole += 1;
                }
            }
        }
        if whole > 0 {
            self.slices.drain(..whole);
        }
        self.len -= front.len;
        front
    }

    /// Takes a copy of the value at the start, which the guest can no longer change.
    pub fn take_value<T: FromBytes + IntoBytes>(&mut self) -> Option<T> {
        let mut value = T::new_zeroed();
        let copied = self.take(size_of::<T>()).copy_to(value.as_mut_bytes());
        (copied == size_of::<T>()).then_some(value)
    }

    pub fn copy_to(&self, bytes: &mut [u8]) -> usize {
        self.slices.iter().fold(0, |done, slice| done + slice.copy_to(&mut bytes[done..]))
    }

    pub fn fill(&self, mut bytes: &[u8]) {
        for slice in &self.slices {
            slice.copy_from(bytes);
            bytes = &bytes[slice.len().min(bytes.len())..];
        }
    }

    /// One read straight into guest memory: at `offset` in a file, or from a socket.
    pub fn read_from(&self, source: BorrowedFd<'_>, offset: Option<u64>) -> io::Result<usize> {
        let (fd, vectors) = (source.as_raw_fd(), self.vectors());
        let (first, count) = (vectors.as_ptr(), vectors.len() as i32);
        // SAFETY: each vector is a slice of guest memory that stays mapped for `'m`, and no Rust reference covers it.
        let count = Errno::result(unsafe {
            offset.map_or_else(|| libc::readv(fd, first, count), |at| libc::preadv(fd, first, count, at as i64))
        })?;
        Ok(count as usize)
    }

    /// As [`Spans::read_from`] a file, but it fails rather than wait for a disk.
    pub fn read_without_waiting(&self, file: BorrowedFd<'_>, offset: u64) -> io::Result<usize> {
        let vectors = self.vectors();
        let (first, count) = (vectors.as_ptr(), vectors.len() as i32);
        // SAFETY: as in `read_from`.
        let read = unsafe { libc::preadv2(file.as_raw_fd(), first, count, offset as i64, libc::RWF_NOWAIT) };
        Ok(Errno::result(read)? as usize)
    }

    /// One write straight from guest memory.
    pub fn write_to(&self, sink: BorrowedFd<'_>, offset: Option<u64>) -> io::Result<usize> {
        let (fd, vectors) = (sink.as_raw_fd(), self.vectors());
        let (first, count) = (vectors.as_ptr(), vectors.len() as i32);
        // SAFETY: each vector is a slice of guest memory that stays mapped for `'m`.
        let count = Errno::result(unsafe {
            offset.map_or_else(|| libc::writev(fd, first, count), |at| libc::pwritev(fd, first, count, at as i64))
        })?;
        Ok(count as usize)
    }

    fn vectors(&self) -> Vec<libc::iovec> {
        let vector = |slice: &VolatileSlice<'_>| libc::iovec {
            iov_base: slice.ptr_guard_mut().as_ptr().cast(),
            iov_len: slice.len(),
        };
        self.slices.iter().take(libc::UIO_MAXIOV as usize).map(vector).collect()
    }
}
