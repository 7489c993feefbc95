//! The network namespace at the far end of `eth0`. No process is in it, only sockets.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::sched::{CloneFlags, setns, unshare};

const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";

#[derive(Debug)]
pub struct Outside {
    outside: File,
    guest: File,
}

impl Outside {
    pub fn new() -> io::Result<Self> {
        let guest = File::open(OWN_NAMESPACE)?;
        unshare(CloneFlags::CLONE_NEWNET)?;
        let outside = File::open(OWN_NAMESPACE);
        setns(&guest, CloneFlags::CLONE_NEWNET)?;
        Ok(Self { outside: outside?, guest })
    }

    /// The sockets that `work` makes, and the settings that it writes, are those of this namespace.
    pub fn enter<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        setns(&self.outside, CloneFlags::CLONE_NEWNET)?;
        let result = work();
        // Each process that was started from here on would have the wrong network.
        setns(&self.guest, CloneFlags::CLONE_NEWNET).expect("the agent can return to the guest's network");
        result
    }
}

impl AsFd for Outside {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.outside.as_fd()
    }
}
