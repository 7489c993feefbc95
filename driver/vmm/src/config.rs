//! What a machine is made of.

use std::fs::File;
use std::os::fd::BorrowedFd;

use berth_files::Share;

use crate::arch;
use crate::kvm::snapshot::Snapshot;
use crate::virtio::block::Extent;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    Kvm,
    Emulated,
}

#[derive(Debug)]
pub struct Config {
    pub engine: Engine,
    pub vcpus: u8,
    pub memory_bytes: u64,
    pub kernel: File,
    pub initramfs: &'static [u8],
    /// The guest's `/dev/vda`, read-only: these, end to end.
    pub image: Vec<Extent>,
    /// The guest's `/dev/vdb`.
    pub disk: File,
    /// The guest's `/dev/vdc` and on.
    pub volumes: Vec<Volume>,
    /// The guest warms its caches, and finds the volumes' places empty, so that it can be saved with nothing of them.
    pub is_for_template: bool,
    pub shares: Vec<Share>,
    /// Resumes this instead of booting.
    pub snapshot: Option<Snapshot>,
    /// The host port on which the guest may open one connection.
    pub agent_port: u32,
    /// Stays open in each part, for the `tracing` subscriber that the part inherits.
    pub log: BorrowedFd<'static>,
}

#[derive(Debug)]
pub struct Volume {
    pub file: File,
    pub read_only: bool,
}

/// The kernel's command line on both engines. Unless they are expedited, RCU's grace periods take a few ticks each.
pub(crate) fn kernel_options() -> String {
    format!(
        "{} quiet panic=-1 dummy.numdummies=0 rcupdate.rcu_cpu_stall_suppress=1 rcupdate.rcu_expedited=1 \
         page_reporting.page_reporting_order=9",
        arch::KERNEL_OPTIONS
    )
}
