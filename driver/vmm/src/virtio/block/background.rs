//! The requests that wait for the host's disk, each on a thread of its own.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use nix::sys::eventfd::{EfdFlags, EventFd};
use tracing::{debug, warn};

use super::disk::{Disk, Outcome, Wait};
use crate::error::Error;
use crate::virtio::Memory;
use crate::virtio::chain::KeptChain;

const MAX_THREADS: usize = 16;
const STACK: usize = 256 << 10;

/// A chain's head, and the count of bytes that it has for the guest.
type Used = (u16, u32);

#[derive(Debug)]
pub struct Background {
    sender: Sender<Result<Used, Error>>,
    receiver: Receiver<Result<Used, Error>>,
    /// Written after each result.
    finished: Arc<EventFd>,
    running: usize,
    results: Vec<Result<Used, Error>>,
}

impl AsFd for Background {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.finished.as_fd()
    }
}

fn answer(disk: &Disk, memory: &Memory, chain: &KeptChain) -> Result<Used, Error> {
    match disk.serve(memory, chain, Wait::Yes)? {
        Outcome::Answered(written) => Ok((chain.head, written)),
        // Only a write finds no room, so the guest has changed the request since it was first read.
        Outcome::NoRoom | Outcome::WouldWait => Err(virtio_queue::Error::InvalidChain.into()),
    }
}

impl Background {
    pub fn new() -> io::Result<Self> {
        let (sender, receiver) = channel();
        let finished = Arc::new(EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?);
        Ok(Self { sender, receiver, finished, running: 0, results: Vec::new() })
    }

    pub fn is_full(&self) -> bool {
        self.running == MAX_THREADS
    }

    /// If the host has no thread to give, it serves the request itself, and returns it.
    pub fn begin(&mut self, disk: &Arc<Disk>, memory: &Memory, chain: KeptChain) -> Result<Option<Used>, Error> {
        let job = (disk.clone(), memory.clone(), chain.clone());
        let (sender, finished) = (self.sender.clone(), self.finished.clone());
        let work = move || {
            let result = answer(&job.0, &job.1, &job.2);
            // Whoever has waited for the result counts on the disk's closing with the device.
            drop(job);
            if sender.send(result).is_ok()
                && let Err(error) = finished.write(1)
            {
                warn!(%error, "cannot announce the end of a disk request");
            }
        };
        if let Err(error) = std::thread::Builder::new().stack_size(STACK).spawn(work) {
            debug!(%error, "a disk request gets no thread");
            return answer(disk, memory, &chain).map(Some);
        }
        self.running += 1;
        Ok(None)
    }

    pub fn take_answered(&mut self) -> Result<Vec<Used>, Error> {
        for result in self.receiver.try_iter() {
            self.running -= 1;
            self.results.push(result);
        }
        self.results.drain(..).collect()
    }

    /// Returns once no request runs. Tells whether there is any to take.
    pub fn wait(&mut self) -> bool {
        self.results.extend(self.receiver.iter().take(std::mem::take(&mut self.running)));
        !self.results.is_empty()
    }

    /// For a device that has been reset. A failure still counts.
    pub fn forget(&mut self) {
        self.wait();
        self.results.retain(Result::is_err);
    }
}
