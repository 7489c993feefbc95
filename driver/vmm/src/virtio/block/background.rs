//! The requests that wait for the host's disk, each on a thread of its own. A thread stays for later requests.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;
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
struct Job {
    disk: Arc<Disk>,
    memory: Memory,
    chain: KeptChain,
}

impl Job {
    /// This uses the job up, because whoever has waited for the result counts on the disk's closing with the device.
    fn answer(self) -> Result<Used, Error> {
        match self.disk.serve(&self.memory, &self.chain, Wait::Yes)? {
            Outcome::Answered(written) => Ok((self.chain.head, written)),
            // Only a write finds no room, so the guest has changed the request since it was first read.
            Outcome::NoRoom | Outcome::WouldWait => Err(virtio_queue::Error::InvalidChain.into()),
        }
    }
}

/// What the threads share.
#[derive(Debug)]
struct Desk {
    jobs: Mutex<Receiver<Job>>,
    answers: Sender<Result<Used, Error>>,
    /// Written after each answer.
    finished: EventFd,
}

impl Desk {
    /// `None` once the device is gone.
    fn next_job(&self) -> Option<Job> {
        self.jobs.lock().recv().ok()
    }

    fn work(&self) {
        while let Some(job) = self.next_job() {
            if self.answers.send(job.answer()).is_ok()
                && let Err(error) = self.finished.write(1)
            {
                warn!(%error, "cannot announce the end of a disk request");
            }
        }
    }
}

#[derive(Debug)]
pub struct Background {
    jobs: Sender<Job>,
    answers: Receiver<Result<Used, Error>>,
    desk: Arc<Desk>,
    threads: usize,
    /// Never more than `threads`.
    running: usize,
    results: Vec<Result<Used, Error>>,
}

impl AsFd for Background {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.desk.finished.as_fd()
    }
}

impl Background {
    pub fn new() -> io::Result<Self> {
        let (jobs, waiting) = channel();
        let (answered, answers) = channel();
        let finished = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
        let desk = Arc::new(Desk { jobs: Mutex::new(waiting), answers: answered, finished });
        Ok(Self { jobs, answers, desk, threads: 0, running: 0, results: Vec::new() })
    }

    pub fn is_full(&self) -> bool {
        self.running == MAX_THREADS
    }

    /// If the host has no thread to give, it serves the request itself, and returns it.
    pub fn begin(&mut self, disk: &Arc<Disk>, memory: &Memory, chain: KeptChain) -> Result<Option<Used>, Error> {
        let job = Job { disk: disk.clone(), memory: memory.clone(), chain };
        if self.running == self.threads {
            let desk = self.desk.clone();
            if let Err(error) = std::thread::Builder::new().stack_size(STACK).spawn(move || desk.work()) {
                debug!(%error, "a disk request gets no thread");
                return job.answer().map(Some);
            }
            self.threads += 1;
        }
        self.jobs.send(job).expect("the desk holds the other end");
        self.running += 1;
        Ok(None)
    }

    pub fn take_answered(&mut self) -> Result<Vec<Used>, Error> {
        for result in self.answers.try_iter() {
            self.running -= 1;
            self.results.push(result);
        }
        self.results.drain(..).collect()
    }

    /// Returns once no request runs. Tells whether there is any to take.
    pub fn wait(&mut self) -> bool {
        self.results.extend(self.answers.iter().take(std::mem::take(&mut self.running)));
        !self.results.is_empty()
    }

    /// For a device that has been reset. A failure still counts.
    pub fn forget(&mut self) {
        self.wait();
        self.results.retain(Result::is_err);
    }
}
