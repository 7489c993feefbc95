//! A generation from start to end.
//!
//! ```text
//! starting ─► running ⇄ unresponsive
//!    │           ⇅ paused
//!    │           └─► stopping ─► stopped
//!    └─── from any of these ───► crashed
//! ```

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use berth_protocol::control::Question;
use berth_runtime::accept;
use berth_runtime::fd::Fd;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use super::{EVENT_LOG_LIMIT, Ending, Keeper, boot, calls, channels, processes, streams, until};
use crate::error::{Result, at};
use crate::sandbox::folder::{Folder, whole_file_lock};
use crate::sandbox::info::Status;
use crate::sandbox::launch::Boot;
use crate::stored::{self, Log};
use crate::{ChannelKind, Close, CloseReason, Happening, Side, State};

const DEFAULT_GRACE: Duration = Duration::from_secs(10);
/// What a guest may take to flush its disk, and a silent one to show that it still lives.
const FLUSH_PATIENCE: Duration = Duration::from_secs(60);
const SILENT_PATIENCE: Duration = Duration::from_secs(5);
/// What clients get to read the end of their output after a stop, and their last frame after that.
const DRAIN_PATIENCE: Duration = Duration::from_secs(5);
const FAREWELL: Duration = Duration::from_millis(500);

pub async fn run(boot: Boot, folder_lock: File, launcher: OwnedFd) -> Result {
    let (folder, new) = (Folder::new(&boot.home, boot.name.clone()), boot.new);
    let (keeper, _alive, listener) =
        take_over(folder.clone(), boot).inspect_err(|_| _ = new.then(|| folder.erase()))?;
    // The launcher may not have closed its copy yet.
    folder_lock.unlock()?;
    drop(folder_lock);

    let (signals, (child_ended, mut child_ends)) =
        (SignalFd::with_flags(&super::signals(), SfdFlags::SFD_CLOEXEC)?, mpsc::channel(1));
    keeper.supervisor.watch("signals", obey_signals(keeper.clone(), Fd::new(signals)?, child_ended));
    // Each client's task holds a sender, so the channel closes when the last has said its last word.
    let (client_token, mut clients_gone) = mpsc::channel::<()>(1);
    let (server, weak_token) = (keeper.clone(), client_token.downgrade());
    tokio::spawn(calls::serve_launcher(keeper.clone(), Fd::new(launcher)?, client_token.clone()));
    let serve =
        move |socket| _ = weak_token.upgrade().map(|token| tokio::spawn(calls::serve(server.clone(), socket, token)));
    keeper.supervisor.watch("listener", async move { accept::serve(&listener, serve).await });

    let close = tokio::select! {
        biased;
        close = until(&keeper.ending, |wish| if let Some(Ending::Now(close)) = wish { Some(close.clone()) } else { None }) => close,
        death = keeper.supervisor.death() => Close::new(CloseReason::SandboxCrashed, Side::Host).because(format!("in the keeper, {death}")),
        result = live(&keeper, &mut child_ends) => match result {
            Ok(why) => Close::new(CloseReason::SandboxStopped, Side::Host).because(why),
            Err(why) => Close::new(CloseReason::SandboxCrashed, Side::Host).because(why),
        },
    };

    let _ = fs::remove_file(folder.file("socket"));
    let never_booted = keeper.state() == State::Starting;
    keeper.booted.get().and_then(|booted| booted.machine.destroy());
    keeper.processes.reconcile(&keeper, &[]);
    keeper.channels.close_all(&keeper, &close);
    keeper.status.send_modify(|status| (status.keeper_pid, status.vmm_pid, status.ports) = (None, None, Vec::new()));
    keeper.set_state(
        if close.reason == CloseReason::SandboxCrashed { State::Crashed } else { State::Stopped },
        Some(close.detail.clone()),
    );
    keeper.ended.send_replace(Some(close.clone()));
    if close.reason != CloseReason::SandboxRestored && (keeper.spec.options.auto_remove || (new && never_booted)) {
        // Whoever holds the lock is waiting for this process to end, in order to remove or restart the sandbox.
        if let Some(_lock) = folder.open().ok().filter(|lock| lock.try_lock().is_ok()) {
            let _ = folder.erase();
        }
    }
    drop(client_token);
    let _ = timeout(FAREWELL, clients_gone.recv()).await;
    Ok(())
}

/// Becomes the sandbox's keeper. The file's lock lasts until it is closed.
fn take_over(folder: Folder, boot: Boot) -> Result<(Arc<Keeper>, File, Fd)> {
    let (spec, previous) = (folder.spec()?, folder.written_status()?);
    let alive = stored::private().open(folder.file("keeper.lock")).map_err(at(&folder.path))?;
    fcntl(&alive, FcntlArg::F_SETLK(&whole_file_lock()))?;
    let _ = fs::remove_file(folder.file("socket"));
    let listener = UnixListener::bind(Folder::short_path(&folder.open()?).join("socket")).map_err(at(&folder.path))?;
    let keeper_pid = Some(std::process::id() as i32);
    let status = Status {
        state: State::Starting,
        generation: boot.generation,
        engine: Some(boot.engine),
        keeper_pid,
        ..Status::default()
    };
    folder.write_status(&status)?;
    let keeper = Arc::new(Keeper {
        status: watch::Sender::new(status),
        ending: watch::Sender::new(None),
        ended: watch::Sender::new(None),
        booted: OnceLock::new(),
        transition: Default::default(),
        events: Mutex::new(Log::open(folder.events(), EVENT_LOG_LIMIT)?),
        followers: OnceLock::new(),
        channels: channels::Channels::new()?,
        processes: processes::Processes::load(&folder)?,
        egress: Default::default(),
        supervisor: Default::default(),
        folder,
        spec,
        boot,
    });
    if !previous.state.has_ended() {
        keeper.log(Happening::Sandbox {
            generation: previous.generation,
            state: State::Crashed,
            reason: Some("the keeper died".into()),
        });
    }
    keeper.log(Happening::Sandbox { generation: keeper.boot.generation, state: State::Starting, reason: None });
    Ok((keeper, alive, Fd::new(listener)?))
}

async fn obey_signals(keeper: Arc<Keeper>, mut signals: Fd, child_ended: mpsc::Sender<()>) -> std::io::Error {
    let mut info = [0; size_of::<libc::signalfd_siginfo>()];
    loop {
        if let Err(error) = signals.read_exact(&mut info).await {
            return error;
        }
        match i32::from(info[0]) {
            libc::SIGCHLD => _ = child_ended.try_send(()),
            libc::SIGUSR1 => keeper.end(Ending::kill("it was removed")),
            libc::SIGUSR2 => keeper.end(Ending::Now(
                Close::new(CloseReason::SandboxRestored, Side::Host).because("a snapshot replaced it"),
            )),
            _ => keeper.end(Ending::Stop { grace: DEFAULT_GRACE, why: "its keeper was told to end".into() }),
        }
    }
}

/// Boots, and returns why the sandbox stopped or why it crashed.
async fn live(keeper: &Arc<Keeper>, child_ends: &mut mpsc::Receiver<()>) -> Result<String, String> {
    let stop_wish = || {
        until(&keeper.ending, |wish| {
            if let Some(Ending::Stop { grace, why }) = wish { Some((*grace, why.clone())) } else { None }
        })
    };
    for port in &keeper.spec.options.ports {
        streams::publish(keeper, *port).map_err(|refusal| refusal.to_string())?;
    }
    let booted = tokio::select! {
        booted = boot::boot(keeper, child_ends) => booted.map_err(|error| error.to_string())?,
        (_, why) = stop_wish() => return Ok(why),
    };
    keeper.set_state(State::Running, None);
    let stop = async {
        let (grace, why) = stop_wish().await;
        let _no_pause = keeper.transition.lock().await;
        let patience = if keeper.state() == State::Unresponsive { SILENT_PATIENCE } else { FLUSH_PATIENCE };
        keeper.set_state(State::Stopping, Some(why.clone()));
        let shut_down = async {
            booted.machine.set_paused(false).await.ok()?;
            timeout(grace.saturating_add(patience), booted.guest.ask(Question::Time)).await.ok()?.ok()?;
            let main_signal = keeper.spec.options.stop_signal.unwrap_or(libc::SIGTERM as u8);
            booted.guest.ask(Question::Shutdown { grace, main_signal }).await.ok()
        };
        if timeout(grace.saturating_add(FLUSH_PATIENCE), shut_down).await.ok().flatten().is_none() {
            return format!("{why}; the guest did not answer, so its disk was not flushed");
        }
        let drained = async {
            keeper.channels.until_drained(|channel| channel.kind != ChannelKind::Ssh).await;
            keeper.processes.main_recorded().await;
        };
        let _ = timeout(DRAIN_PATIENCE, drained).await;
        why
    };
    tokio::select! {
        biased;
        why = booted.machine.death(child_ends) => Err(why),
        why = stop => Ok(why),
    }
}
