//! Passes this program's signals on to a process in a sandbox.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use berth_client::{Name, Process, ProcessId, Remote, Sandbox};
use nix::sys::signal::{SigSet, Signal};
use parking_lot::Mutex;

use crate::output::{FAILED, notice};
use crate::terminal;

const CAUGHT: [Signal; 5] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGQUIT, Signal::SIGHUP, Signal::SIGWINCH];
/// How long an earlier signal may still take to be confirmed when another arrives.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(1);

struct Target {
    sandbox: Sandbox,
    id: ProcessId,
    remote: Remote,
}

pub struct Signals {
    sandbox: Name,
    target: OnceLock<Target>,
    /// Held from a signal's arrival until the guest has confirmed it.
    unconfirmed: Mutex<()>,
}

impl Signals {
    /// A signal that comes before [`Signals::direct_to`] waits for that.
    pub fn catch(sandbox: &Name) -> Result<Arc<Self>> {
        let caught: SigSet = CAUGHT.into_iter().collect();
        caught.thread_block()?;
        let signals = Arc::new(Self { sandbox: sandbox.clone(), target: OnceLock::new(), unconfirmed: Mutex::new(()) });
        let on_thread = signals.clone();
        std::thread::Builder::new().spawn(move || {
            while let Ok(signal) = caught.wait() {
                on_thread.take(signal);
            }
        })?;
        Ok(signals)
    }

    pub fn direct_to(&self, sandbox: &Sandbox, process: &Process) {
        self.target.get_or_init(|| Target {
            sandbox: sandbox.clone(),
            id: process.id().clone(),
            remote: process.remote(),
        });
    }

    fn take(self: &Arc<Self>, signal: Signal) {
        if signal != Signal::SIGWINCH {
            let signals = self.clone();
            std::thread::spawn(move || signals.pass_on(signal));
        } else if let Some(target) = self.target.get() {
            target.remote.resize(terminal::size());
        }
    }

    fn pass_on(&self, signal: Signal) {
        let Some(unconfirmed) = self.unconfirmed.try_lock_for(CONFIRMATION_TIMEOUT) else { self.give_up() };
        if self.send(signal).is_err() {
            // It stays unconfirmed, so the next signal ends this client and says why.
            std::mem::forget(unconfirmed);
        }
    }

    fn send(&self, signal: Signal) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let target = self.target.wait();
        Ok(runtime.block_on(target.sandbox.after_rename()?.signal(&target.id, signal as u8))?)
    }

    fn give_up(&self) -> ! {
        terminal::restore();
        let remedy = match self.target.get() {
            Some(target) => format!("resume with `berth attach {}/{}`", self.sandbox, target.id),
            None => "`berth procs` shows whether it started".into(),
        };
        notice(format_args!("the guest does not answer, so the process was not signalled; {remedy}"));
        std::process::exit(FAILED.into())
    }
}
