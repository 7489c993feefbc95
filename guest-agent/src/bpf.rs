//! Loads the few BPF programs that a pod's guest needs. Each is a handful of instructions, written out here.

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::errno::Errno;
use nix::sys::mman::{MapFlags, ProtFlags, mmap};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use zerocopy::{Immutable, IntoBytes};

use crate::cgroup::WORK;

// From `linux/bpf.h`.
const MAP_CREATE: i32 = 0;
const PROG_LOAD: i32 = 5;
const PROG_ATTACH: i32 = 8;
const ALLOW_MULTI: u32 = 2;
const MAP_TYPE_RINGBUF: u32 = 27;
const RINGBUF_OUTPUT: i32 = 130;
const FORCE_WAKEUP: i32 = 2;
const PSEUDO_MAP_FD: u8 = 1;
const DEVICE_IS_CHAR: i32 = 2;
const DEVICE_IS_READ_OR_WRITTEN: i32 = 6 << 16;

const LOAD_WORD: u8 = 0x61;
const LOAD_WIDE: u8 = 0x18;
const STORE_WIDE: u8 = 0x7a;
const SET: u8 = 0xb7;
const COPY: u8 = 0xbf;
const ADD: u8 = 0x07;
const SKIP_IF_ANY_BIT: u8 = 0x45;
const SKIP_UNLESS_EQUAL: u8 = 0x55;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
const STACK: u8 = 10;

const PAGE: usize = 4096;

/// A place in the kernel at which a cgroup's program runs.
#[derive(Debug, Clone, Copy)]
pub struct Hook {
    program_type: u32,
    attach_type: u32,
}

impl Hook {
    pub const TCP_STEP: Self = Self { program_type: 13, attach_type: 3 };
    pub const BOUND_IPV4: Self = Self { program_type: 9, attach_type: 12 };
    pub const BOUND_IPV6: Self = Self { program_type: 9, attach_type: 13 };
    const DEVICE: Self = Self { program_type: 15, attach_type: 6 };
}

/// `struct bpf_insn`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    value: i32,
}

fn instruction(code: u8, target: u8, source: u8, offset: i16, value: i32) -> Instruction {
    Instruction { code, registers: source << 4 | target, offset, value }
}

/// The part of `union bpf_attr` for loading a program.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct Load {
    program_type: u32,
    count: u32,
    instructions: u64,
    licence: u64,
    log_version_flags_name_and_device: [u32; 11],
    attach_type: u32,
}

/// # Safety
///
/// Each pointer in `attributes` must be valid for that command.
unsafe fn bpf(command: i32, attributes: &[u8]) -> io::Result<i32> {
    // SAFETY: the kernel reads that many bytes, and the caller vouches for what they point at.
    Ok(Errno::result(unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), attributes.len()) })? as i32)
}

/// It runs for the workload's processes from then on.
fn attach(hook: Hook, program: &[Instruction]) -> io::Result<()> {
    let load = Load {
        program_type: hook.program_type,
        attach_type: hook.attach_type,
        count: program.len() as u32,
        instructions: program.as_ptr() as u64,
        licence: c"Apache-2.0".as_ptr() as u64,
        ..Load::default()
    };
    // SAFETY: both pointers outlive the call, which returns a descriptor that nothing else owns.
    let loaded = unsafe { OwnedFd::from_raw_fd(bpf(PROG_LOAD, load.as_bytes())?) };
    let cgroup = File::open(WORK)?;
    let attributes = [cgroup.as_raw_fd() as u32, loaded.as_raw_fd() as u32, hook.attach_type, ALLOW_MULTI];
    // SAFETY: there is no pointer among them.
    unsafe { bpf(PROG_ATTACH, attributes.as_bytes()) }.map(drop)
}

/// Through a disk, root could change any file. As under runc, a node for one can still be made.
pub fn forbid_block_devices() -> io::Result<()> {
    let is_allowed = [
        instruction(LOAD_WORD, 2, 1, 0, 0),
        instruction(SET, 0, 0, 0, 1),
        instruction(SKIP_IF_ANY_BIT, 2, 0, 3, DEVICE_IS_CHAR),
        instruction(SKIP_IF_ANY_BIT, 2, 0, 1, DEVICE_IS_READ_OR_WRITTEN),
        instruction(EXIT, 0, 0, 0, 0),
        instruction(SET, 0, 0, 0, 0),
        instruction(EXIT, 0, 0, 0, 0),
    ];
    attach(Hook::DEVICE, &is_allowed)
}

/// A ring buffer that programs write to only in order to wake the agent.
pub struct Bell {
    map: AsyncFd<OwnedFd>,
    read: &'static AtomicUsize,
    written: &'static AtomicUsize,
}

impl Bell {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the type, two sizes and the capacity are no pointers, and nothing else owns the new descriptor.
        let map = unsafe { OwnedFd::from_raw_fd(bpf(MAP_CREATE, [MAP_TYPE_RINGBUF, 0, 0, PAGE as u32].as_bytes())?) };
        let read = position(&map, 0, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)?;
        let written = position(&map, PAGE, ProtFlags::PROT_READ)?;
        // SAFETY: an `OwnedFd` has one descriptor for as long as it lives.
        Ok(Self { map: unsafe { AsyncFd::register_with_interest(map, Interest::READABLE) }?, read, written })
    }

    /// It rings whenever the hook's context has `value` in the word at `offset`.
    pub fn ring_at(&self, hook: Hook, offset: i16, value: i32) -> io::Result<()> {
        let ring = [
            instruction(STORE_WIDE, STACK, 0, -8, 0),
            instruction(LOAD_WIDE, 1, PSEUDO_MAP_FD, 0, self.map.as_raw_fd()),
            instruction(0, 0, 0, 0, 0),
            instruction(COPY, 2, STACK, 0, 0),
            instruction(ADD, 2, 0, 0, -8),
            instruction(SET, 3, 0, 0, 8),
            instruction(SET, 4, 0, 0, FORCE_WAKEUP),
            instruction(CALL, 0, 0, 0, RINGBUF_OUTPUT),
        ];
        let test =
            [instruction(LOAD_WORD, 2, 1, offset, 0), instruction(SKIP_UNLESS_EQUAL, 2, 0, ring.len() as i16, value)];
        let allow = [instruction(SET, 0, 0, 0, 1), instruction(EXIT, 0, 0, 0, 0)];
        attach(hook, &test.into_iter().chain(ring).chain(allow).collect::<Vec<_>>())
    }

    /// Completes once it has rung since this last completed.
    pub async fn rung(&self) -> io::Result<()> {
        self.map.readable().await?.clear_ready();
        self.read.store(self.written.load(Ordering::Relaxed), Ordering::Release);
        Ok(())
    }
}

/// The reader's position is on a ring buffer's first page, and the writers' on its second.
fn position(map: &OwnedFd, offset: usize, protection: ProtFlags) -> io::Result<&'static AtomicUsize> {
    const LEN: NonZeroUsize = NonZeroUsize::new(PAGE).unwrap();
    // SAFETY: the new page is aligned and never unmapped. The kernel changes it atomically, and the read-only one gets
    // only relaxed loads.
    Ok(unsafe { mmap(None, LEN, protection, MapFlags::MAP_SHARED, map, offset as i64)?.cast().as_ref() })
}
