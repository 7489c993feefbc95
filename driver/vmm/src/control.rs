//! The packet socket between the keeper and its vmm.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::error::{During, Error, SnapshotError};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    /// Joins the socket that comes with it to this guest port. It gets no reply: a failure closes the socket.
    Connect(u32),
    Pause,
    Resume,
    /// Writes a paused machine to the two files that come with it: state, then memory.
    Snapshot,
    Counters,
    /// Tries again the write that [`Reply::DiskFull`] told of.
    RetryDisk,
    /// Ends the machine if no interrupt can wake any of its CPUs. With no firmware there is nothing to switch off, so
    /// that is all there is to see of a guest that has powered off.
    EndIfHalted,
    /// Writes the guest's [`WorkingSet`](crate::WorkingSet) to the file that comes with it.
    SaveWorkingSet,
    /// For a guest that has booted for a template, once that is saved.
    ShowVolumes,
    /// Gives up the disks and their locks, for a machine that is about to be killed.
    CloseDisks,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Failed {
        message: String,
        no_space: bool,
    },
    Counters(Counters),
    /// Unasked: why the machine has ended.
    Ended(Ending),
    /// Unasked: a write waits for room on the host, until [`Command::RetryDisk`].
    DiskFull,
}

impl Reply {
    pub(crate) fn failed(error: &Error) -> Self {
        let no_space = matches!(error, Error::Snapshot(SnapshotError::Io(cause)) if matches!(cause.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT)));
        Self::Failed { message: error.to_string(), no_space }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// The guest rebooted, as it does on a panic too.
    Reset,
    Halted,
    /// QEMU's own status tells why.
    EmulatorEnded,
    Failed(String),
}

/// The vmm's ends of the connections to its keeper.
pub(crate) struct Wires {
    pub control: OwnedFd,
    pub agent: UnixStream,
    pub console: File,
}

/// What a machine has cost so far, in units that are the same on any host.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// Returns from `KVM_RUN` to the vmm.
    pub exits: u64,
    pub vsock_interrupts: u64,
    pub vsock_packets_in: u64,
    pub vsock_packets_out: u64,
    /// Reads, writes and waits of the vsock device.
    pub vsock_syscalls: u64,
    pub vsock_connections: u64,
}

pub fn send(socket: impl AsFd, message: &impl Serialize, files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
    let files: Vec<_> = files.iter().map(AsRawFd::as_raw_fd).collect();
    let rights = [ControlMessage::ScmRights(&files)];
    let rights = if files.is_empty() { &[][..] } else { &rights };
    sendmsg::<()>(socket.as_fd().as_raw_fd(), &[IoSlice::new(&bytes)], rights, MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(())
}

/// Takes one message without waiting. Files that found no free descriptor are missing from it.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut bytes = [0; 2048];
    let mut space = nix::cmsg_space!([RawFd; 3]);
    let mut parts = [IoSliceMut::new(&mut bytes)];
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
    let received = recvmsg::<()>(socket.as_fd().as_raw_fd(), &mut parts, Some(&mut space), flags)?;
    let mut files = Vec::new();
    for message in received.cmsgs().into_iter().flatten() {
        if let ControlMessageOwned::ScmRights(fds) = message {
            // SAFETY: the kernel has just made these descriptors for this process.
            files.extend(fds.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
        }
    }
    match received.bytes {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        len => Ok((postcard::from_bytes(&bytes[..len]).map_err(io::Error::other)?, files)),
    }
}

/// The vmm's side: the next command, if one is waiting.
pub(crate) fn next_command(socket: impl AsFd) -> Result<Option<(Command, Vec<OwnedFd>)>, Error> {
    match receive(socket) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some).during("hear the keeper"),
    }
}
