//! Guest RAM: its layout, its host mapping, and its part of a snapshot.

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, mmap_anonymous};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap, MmapRegion};
use zerocopy::IntoBytes;

use super::working_set::WorkingSet;
use crate::arch::layout::{GAP, PAGE};
use crate::error::{During, Error};
use crate::virtio::Memory;

/// A huge page, and the unit in which a snapshot is mapped.
const BLOCK: usize = 2 << 20;
/// In an entry of `/proc/self/pagemap`.
const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
const OF_FILE: u64 = 1 << 61;
const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// RAM is one host mapping, which is never unmapped. Offsets count from its start and skip the gap.
pub struct Ram {
    pub guest: Memory,
    pub bytes: u64,
    base: usize,
    pagemap: File,
    /// What is mapped from a snapshot.
    inherited: Vec<Range<u64>>,
}

impl Ram {
    pub fn new(bytes: u64) -> Result<Self, Error> {
        let len =
            NonZeroUsize::new(bytes as usize + BLOCK).ok_or("it is too large").during("allocate the guest's memory")?;
        // SAFETY: a new mapping at an address that the kernel picks overlaps nothing.
        let start = unsafe { mmap_anonymous(None, len, READ_WRITE, MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE) };
        let start = start.during("allocate the guest's memory (give it less with --memory)")?;
        // SAFETY: the advice changes no contents.
        if let Err(error) = unsafe { madvise(start, len.get(), MmapAdvise::MADV_HUGEPAGE) } {
            tracing::info!(%error, "this host gives the guest no huge pages");
        }
        let base = (start.as_ptr() as usize).next_multiple_of(BLOCK);
        let mut regions = Vec::new();
        let ranges = [(0, 0..bytes.min(GAP.start)), (GAP.end, GAP.start..bytes)];
        for (address, offsets) in ranges.into_iter().filter(|(_, offsets)| !offsets.is_empty()) {
            let (host, len) = ((base + offsets.start as usize) as *mut u8, (offsets.end - offsets.start) as usize);
            // SAFETY: the range lies within the mapping made above, which lasts as long as the process.
            let region = unsafe { MmapRegion::build_raw(host, len, READ_WRITE.bits(), libc::MAP_PRIVATE) };
            regions.extend(GuestRegionMmap::new(region.during("map the guest's memory")?, GuestAddress(address)));
        }
        let guest = Memory::from_regions(regions).during("map the guest's memory")?;
        let pagemap = File::open("/proc/self/pagemap").during("open /proc/self/pagemap")?;
        Ok(Self { guest, bytes, base, pagemap, inherited: Vec::new() })
    }

    /// Takes memory slots 0 and 1.
    pub fn register(&self, vm: &VmFd) -> Result<(), Error> {
        for (slot, region) in (0..).zip(self.guest.iter()) {
            let (guest_phys_addr, userspace_addr) = (region.start_addr().0, region.as_ptr() as u64);
            let slot = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr,
                memory_size: region.len(),
                userspace_addr,
            };
            // SAFETY: the region stays mapped for the life of the process, and overlaps no other slot.
            unsafe { vm.set_user_memory_region(slot) }.during("give the guest its memory")?;
        }
        Ok(())
    }

    /// Maps the used parts of a snapshot copy-on-write. The rest stays anonymous, and so can be huge pages.
    pub fn map_snapshot(&mut self, file: &File, extents: &[Range<u64>]) -> Result<(), Error> {
        for extent in extents {
            let len = NonZeroUsize::new(extent.end.saturating_sub(extent.start) as usize)
                .filter(|_| extent.end <= self.bytes);
            let len = len.ok_or("an extent lies outside memory").during("map the snapshot")?;
            let (address, flags) =
                (NonZeroUsize::new(self.base + extent.start as usize), MapFlags::MAP_PRIVATE | MapFlags::MAP_FIXED);
            // SAFETY: the range lies within our own mapping, which nothing uses yet.
            unsafe { mmap(address, len, READ_WRITE, flags | MapFlags::MAP_NORESERVE, file, extent.start as i64) }
                .during("map the snapshot")?;
        }
        self.inherited = extents.to_vec();
        Ok(())
    }

    /// Makes the guest's own copies of these pages. Linux 5.14 and later can do that.
    pub fn copy_ahead(&self, pages: &WorkingSet) -> nix::Result<()> {
        for run in pages.runs().filter(|run| run.end <= self.bytes / PAGE as u64) {
            let (start, len) = (self.base + run.start as usize * PAGE, (run.end - run.start) as usize * PAGE);
            // SAFETY: the range lies within RAM, and the advice changes no contents.
            Errno::result(unsafe { libc::madvise(start as *mut _, len, libc::MADV_POPULATE_WRITE) })?;
        }
        Ok(())
    }

    /// The pages of the snapshot of which the guest has its own copies.
    pub fn working_set(&self) -> io::Result<WorkingSet> {
        let mut pages = Vec::new();
        for start in self.inherited.iter().flat_map(|extent| extent.clone().step_by(BLOCK)) {
            for (page, entry) in (start / PAGE as u64..).zip(self.page_entries(start)?) {
                if entry & PRESENT_OR_SWAPPED != 0 && entry & OF_FILE == 0 {
                    pages.push(page as u32);
                }
            }
        }
        Ok(WorkingSet::new(pages))
    }

    /// What the host says of each page of the block at `start`.
    fn page_entries(&self, start: u64) -> io::Result<[u64; BLOCK / PAGE]> {
        let mut entries = [0; BLOCK / PAGE];
        self.pagemap.read_exact_at(entries.as_mut_bytes(), (self.base as u64 + start) / PAGE as u64 * 8)?;
        Ok(entries)
    }

    /// Writes the pages that hold anything to a sparse file, and returns the runs of blocks that have some.
    /// The guest and its devices must be still.
    pub fn save(&self, file: &File) -> io::Result<Vec<Range<u64>>> {
        let mut extents: Vec<Range<u64>> = Vec::new();
        for start in (0..self.bytes).step_by(BLOCK) {
            let (host, end) = (self.base + start as usize, self.bytes.min(start + BLOCK as u64));
            let entries = self.page_entries(start)?;
            let inherited = self.inherited.iter().any(|extent| extent.contains(&start));
            // SAFETY: the block lies within RAM, and nothing writes to it while the machine is still.
            let block = unsafe { std::slice::from_raw_parts(host as *const u8, (end - start) as usize) };
            // Reading a page that was never touched would only allocate it.
            let used =
                |(page, entry): (&[u8], u64)| (inherited || entry & PRESENT_OR_SWAPPED != 0) && page != [0; PAGE];
            let used: Vec<bool> = block.chunks(PAGE).zip(entries).map(used).collect();
            let mut offset = 0;
            for run in used.chunk_by(PartialEq::eq) {
                if run[0] {
                    file.write_all_at(&block[offset..offset + run.len() * PAGE], start + offset as u64)?;
                }
                offset += run.len() * PAGE;
            }
            match extents.last_mut() {
                _ if !used.contains(&true) => {}
                Some(last) if last.end == start => last.end = end,
                _ => extents.push(start..end),
            }
        }
        file.set_len(self.bytes)?;
        fill_holes_on_tmpfs(file, &extents)?;
        Ok(extents)
    }
}

/// There even reading a mapped hole takes room, so on a full disk a restored guest could not reach its own memory.
fn fill_holes_on_tmpfs(file: &File, extents: &[Range<u64>]) -> nix::Result<()> {
    if fstatfs(file)?.filesystem_type() != TMPFS_MAGIC {
        return Ok(());
    }
    for extent in extents {
        fallocate(file, FallocateFlags::empty(), extent.start as i64, (extent.end - extent.start) as i64)?;
    }
    Ok(())
}
