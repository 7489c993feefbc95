//! Plays a guest's driver, for tests and fuzzing.

use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::device::{Memory, QUEUE_SIZE};

/// Guest memory that each queue takes: its rings, then one slot of data for each descriptor.
const REGION: u64 = RINGS + SLOT * QUEUE_SIZE as u64;
const RINGS: u64 = 0x4000;
const SLOT: u64 = 64 << 10;

pub fn memory(queues: u64) -> Memory {
    Memory::from_ranges(&[(GuestAddress(0), (queues * REGION) as usize)]).expect("memory for a test")
}

pub struct Driver<'m> {
    pub queue: Queue,
    memory: &'m Memory,
    base: u64,
    next_descriptor: u16,
    offered: u16,
    collected: u16,
}

impl<'m> Driver<'m> {
    pub fn new(memory: &'m Memory, index: u64) -> Self {
        let (base, mut queue) = (index * REGION, Queue::new(QUEUE_SIZE).expect("a valid size"));
        queue.set_desc_table_address(Some(base as u32), None);
        queue.set_avail_ring_address(Some(base as u32 + 0x1000), None);
        queue.set_used_ring_address(Some(base as u32 + 0x2000), None);
        queue.set_ready(true);
        Self { queue, memory, base, next_descriptor: 0, offered: 0, collected: 0 }
    }

    /// Offers a chain with one descriptor for each of `readable`, then one of each size in `writable`.
    pub fn offer(&mut self, readable: &[&[u8]], writable: &[u32]) {
        let parts = readable.iter().map(|data| (*data, data.len() as u32, 0));
        let parts: Vec<_> = parts.chain(writable.iter().map(|len| (&[][..], *len, VRING_DESC_F_WRITE))).collect();
        self.write(0x1004 + u64::from(self.offered % QUEUE_SIZE) * 2, self.next_descriptor);
        for (position, (data, len, flags)) in parts.iter().enumerate() {
            let index = u64::from(self.next_descriptor);
            self.next_descriptor = (self.next_descriptor + 1) % QUEUE_SIZE;
            let address = self.base + RINGS + index * SLOT;
            self.memory.write_slice(data, GuestAddress(address)).expect("data fits its slot");
            let flags = flags | if position + 1 < parts.len() { VRING_DESC_F_NEXT } else { 0 };
            self.write(index * 16, Descriptor::new(address, *len, flags as u16, self.next_descriptor));
        }
        self.offered = self.offered.wrapping_add(1);
        self.write(0x1002, self.offered);
    }

    /// Fills the queue with arbitrary bytes: the available ring's index and first entry, then descriptors and buffers.
    pub fn scribble(&self, bytes: &[u8]) {
        let (ring, rest) = bytes[..bytes.len().min(0x1000)].split_at(bytes.len().min(4));
        for (offset, bytes) in [(0x1002, ring), (0, rest), (RINGS, rest.get(32..).unwrap_or_default())] {
            self.memory.write_slice(bytes, GuestAddress(self.base + offset)).expect("within the queue's region");
        }
    }

    /// What the device wrote into the next chain that it gave back.
    pub fn collect(&mut self) -> Option<Vec<u8>> {
        if self.read::<u16>(0x2002) == self.collected {
            return None;
        }
        let [head, len] = self.read::<[u32; 2]>(0x2004 + u64::from(self.collected % QUEUE_SIZE) * 8);
        self.collected = self.collected.wrapping_add(1);
        let (mut written, mut descriptor) = (Vec::new(), self.read::<Descriptor>(u64::from(head) * 16));
        loop {
            if descriptor.is_write_only() {
                let mut part = vec![0; descriptor.len() as usize];
                self.memory.read_slice(&mut part, descriptor.addr()).expect("a descriptor of ours");
                written.extend(part);
            }
            if !descriptor.has_next() {
                written.truncate(len as usize);
                return Some(written);
            }
            descriptor = self.read(u64::from(descriptor.next()) * 16);
        }
    }

    fn write(&self, offset: u64, value: impl vm_memory::ByteValued) {
        self.memory.write_obj(value, GuestAddress(self.base + offset)).expect("within the rings");
    }

    fn read<T: vm_memory::ByteValued>(&self, offset: u64) -> T {
        self.memory.read_obj(GuestAddress(self.base + offset)).expect("within the rings")
    }
}
