//! What PID 1 is to the workload: the agent, or the main process in namespaces that the other processes join.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use berth_protocol::{Code, ExitStatus, Refusal};
use berth_runtime::pidfd::Pidfd;
use nix::fcntl::{OFlag, open};
use nix::mount::{MsFlags, mount};
use nix::sys::stat::Mode;
use nix::unistd::{dup2_stderr, dup2_stdout};
use tokio::sync::watch;

use crate::files::path_of;
use crate::spawn::Namespaces;

/// SIGRTMIN+3, as the C library counts. SIGTERM only makes systemd start itself again.
const HALT_SYSTEMD: u8 = 37;

#[derive(Debug, Clone, Default)]
enum State {
    #[default]
    Agent,
    AwaitingMain,
    /// With its pid outside the namespace.
    Main(i32, Arc<Pidfd>),
    MainFailed,
}

#[derive(Debug, Default)]
pub struct Init(watch::Sender<State>);

impl Init {
    /// The main process is to be PID 1.
    pub fn leave_to_main(&self) -> nix::Result<()> {
        self.0.send_replace(State::AwaitingMain);
        // So that the agent sees what the workload mounts, such as a /run with sockets in it.
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_SHARED | MsFlags::MS_REC, None::<&str>)
    }

    pub fn for_main(&self) -> Namespaces {
        if matches!(*self.0.borrow(), State::AwaitingMain) { Namespaces::New } else { Namespaces::Agents }
    }

    /// `pid` is `None` if its start has failed.
    pub fn main_started(&self, pid: Option<i32>) {
        // One that has ended already cannot be opened, and then there is nothing to join.
        let main = pid.and_then(|pid| Some(State::Main(pid, Arc::new(Pidfd::open(pid).ok()?))));
        self.0.send_replace(main.unwrap_or(State::MainFailed));
    }

    fn is(&self, pid: i32) -> bool {
        matches!(*self.0.borrow(), State::Main(main, _) if main == pid)
    }

    /// Linux reports a namespace that has powered off as a death by SIGINT, which cannot otherwise kill a PID 1.
    pub fn true_status(&self, pid: i32, status: ExitStatus) -> ExitStatus {
        let has_powered_off = status.signal == Some(libc::SIGINT as u8) && self.is(pid);
        if has_powered_off { ExitStatus { exit_code: Some(0), signal: None, ..status } } else { status }
    }

    /// It waits for a main process that is to be PID 1.
    pub async fn for_others(&self) -> Result<Namespaces, Refusal> {
        match self.0.subscribe().wait_for(|state| !matches!(state, State::AwaitingMain)).await.as_deref() {
            Ok(State::Agent) => Ok(Namespaces::Agents),
            Ok(State::Main(_, main)) => Ok(Namespaces::Of(main.clone())),
            _ => Err(Refusal::new(Code::Stopping, "the sandbox is stopping, because its main process did not start")),
        }
    }

    /// What asks the main process `pid` to end, if the sandbox has `signal` for that.
    pub fn stop_signal(&self, pid: u32, signal: u8) -> u8 {
        let is_systemd = || std::fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"systemd\n");
        if self.is(pid as i32) && i32::from(signal) == libc::SIGTERM && is_systemd() { HALT_SYSTEMD } else { signal }
    }
}

/// Makes `/proc/1/fd/1` and `/proc/1/fd/2` lead to these.
///
/// The agent becomes neither a reader nor a writer of them, so they end when they would have.
pub fn pose_as_main(stdout: &OwnedFd, stderr: &OwnedFd) -> io::Result<()> {
    let console = File::from(io::stderr().as_fd().try_clone_to_owned()?);
    std::panic::set_hook(Box::new(move |panic| drop(writeln!(&console, "{panic}"))));
    let place = |stream: &OwnedFd| open(&path_of(stream.as_raw_fd()), OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty());
    dup2_stdout(place(stdout)?)?;
    Ok(dup2_stderr(place(stderr)?)?)
}
