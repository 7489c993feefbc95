//! The control link: the agent announces itself on it, answers the keeper, and tells it what happens.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use berth_protocol::{
    Answer, Code, Frame, GuestUsage, Hello, Message, Order, ProcessId, Protocol, Question, Refusal, VSOCK_PORT,
};
use berth_runtime::fd::Fd;
use berth_runtime::link::Link;
use berth_runtime::outbox::write_all;
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::time::TimeSpec;
use nix::time::ClockId;
use nix::unistd::Pid;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::warn;
use vsock::{VMADDR_CID_HOST, VsockStream};

use crate::agent::Agent;
use crate::{cgroup, root, setup, trust, vsock_buffers};

/// How long killed processes get to die, before the disk is flushed without them.
const KILLED_WITHIN: Duration = Duration::from_secs(5);

/// The link ends only when the guest has been restored from a snapshot, and then a new keeper awaits it.
pub async fn run(agent: Arc<Agent>) -> anyhow::Error {
    loop {
        if let Err(error) = serve_generation(&agent).await {
            return error;
        }
        agent.network.forget_pending();
    }
}

async fn serve_generation(agent: &Arc<Agent>) -> Result<()> {
    let socket = Fd::new(VsockStream::connect_with_cid_port(VMADDR_CID_HOST, VSOCK_PORT)?)?;
    let Link { mut reader, mut writer } = vsock_buffers::link(socket);
    let (keeper, queue) = agent.outbox.connect();
    let offer = Protocol::current();
    // `reply` puts each answer in the agreed version, which is not known yet.
    writer.set_version(offer.version);
    writer.queue(Hello { processes: agent.processes.reports(), protocol: offer }.frame())?;
    let listen = async {
        while let Ok(Frame::Message(message)) = reader.next().await {
            match message {
                Message::Ask(number, question) => {
                    tokio::spawn(reply(agent.clone(), keeper.clone(), number, *question));
                }
                Message::Order(order) => {
                    tokio::spawn(obey(agent.clone(), order));
                }
                _ => warn!("the keeper sent a message that has no place on the control link"),
            }
        }
    };
    tokio::select! {
        _ = write_all(writer, queue) => {}
        () = listen => {}
    }
    Ok(())
}

async fn reply(agent: Arc<Agent>, keeper: mpsc::Sender<Message>, number: u32, question: Question) {
    let message = match answer(&agent, question).await {
        Ok(answer) => Message::Answer(number, Ok(answer)),
        Err(refusal) => Message::Declined(number, refusal),
    };
    // It fails only if the keeper that asked is gone.
    let _ = keeper.send(message.for_version(agent.outbox.version())).await;
}

async fn answer(agent: &Arc<Agent>, question: Question) -> Result<Answer, Refusal> {
    match question {
        Question::Time => return Ok(Answer::Time(now())),
        Question::Processes => return Ok(Answer::Processes(agent.processes.reports())),
        Question::Usage => return usage(agent).map(Answer::Usage).map_err(guest_failed),
        Question::KernelLog => return kernel_log().map(Answer::KernelLog).map_err(guest_failed),
        Question::Setup(setup) => setup::apply(agent, *setup).map_err(setup_failed)?,
        Question::Prepare(extras) => *agent.extras.lock() = extras.into(),
        Question::Trust(trust) => {
            let mut defaults = agent.children.defaults.lock();
            defaults.trust_env = trust::install(trust, &defaults.env).map_err(guest_failed)?;
        }
        Question::ChangeCopy(number, changes) => agent.copies.change(number, changes).map_err(guest_failed)?,
        Question::ReadCopy(number) => return agent.copies.read_end(number).map(Answer::Contents).map_err(guest_failed),
        Question::Freeze(frozen) => agent.freezer.set_for_snapshot(frozen).map_err(guest_failed)?,
        Question::Tasks => {
            let trees = agent.processes.trees.clone();
            return spawn_blocking(move || trees.tasks())
                .await
                .map_err(guest_failed)?
                .map(Answer::Tasks)
                .map_err(guest_failed);
        }
        Question::SignalTree(id, signal) => {
            // That waits for a start which is under way.
            agent.processes.find(&id).await?;
            agent.processes.trees.signal(&id, signal.into()).await?;
        }
        Question::Signal(id, signal) => {
            if !agent.processes.find(&id).await?.signal(signal.into()) {
                return Err(Refusal::new(Code::ProcessEnded, format!("process {id} has already exited")));
            }
        }
        Question::Shutdown { grace, main_signal } => {
            end_processes(agent, grace, main_signal).await;
            // On a thread, so that the processes' last output and the heartbeat do not wait for the disk.
            let agent = agent.clone();
            let flushed =
                spawn_blocking(move || agent.disk.flush().and(agent.volumes.close())).await.map_err(guest_failed)?;
            flushed.map_err(|error| guest_failed(format_args!("a write in the guest has failed ({error})")))?;
        }
        Question::Flush => spawn_blocking(nix::unistd::sync).await.map_err(guest_failed)?,
    }
    Ok(Answer::Done)
}

fn guest_failed(error: impl Display) -> Refusal {
    Refusal::new(Code::GuestFailed, format!("{error:#}"))
}

fn setup_failed(error: anyhow::Error) -> Refusal {
    if error.is::<berth_protocol::accounts::Unknown>() {
        Refusal::new(Code::NoSuchUser, format!("{error:#}"))
    } else {
        guest_failed(error)
    }
}

async fn obey(agent: Arc<Agent>, order: Order) {
    match order {
        Order::Agree(protocol) => agent.outbox.agree(protocol),
        Order::Kill(id) => {
            if let Ok(process) = agent.processes.find(&id).await {
                process.kill();
            }
        }
        Order::Forget(id) => agent.processes.forget(&id),
        Order::StepClock { micros } => step_clock(micros),
        Order::Reject { dial } => agent.network.egress.reject(dial),
        Order::RejectUdp { dial } => agent.network.udp.reject(dial),
        Order::Resolved { query, response } => agent.network.resolver.resolved(query, response),
        Order::SessionStarted { ticket, result } => agent.tickets.answer(ticket, result),
        Order::Sabotage { task, panic } => {
            if !agent.supervisor.sabotage(&task, panic) {
                warn!(task, "no such task can be sabotaged");
            }
        }
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn step_clock(micros: i64) {
    let right = Duration::from_micros((now().as_micros() as u64).saturating_add_signed(micros));
    if let Err(error) = ClockId::CLOCK_REALTIME.set_time(TimeSpec::from_duration(right)) {
        warn!(%error, "cannot set the clock");
    }
}

async fn end_processes(agent: &Agent, grace: Duration, main_signal: u8) {
    agent.children.start_no_more();
    // A process that is frozen for one could not end by itself.
    for id in agent.freezer.exporters() {
        if let Ok(exporter) = agent.processes.find(&id).await {
            exporter.kill();
        }
    }
    // Whatever outlasts the grace is killed.
    let _ = timeout(grace, ask_to_end(agent, main_signal)).await;
    cgroup::kill_all();
    signal_everyone(Signal::SIGKILL);
    if timeout(KILLED_WITHIN, all_reaped(agent)).await.is_err() {
        warn!("a process has outlived SIGKILL");
    }
    // The exits are reported before the answer.
    tokio::task::yield_now().await;
}

async fn ask_to_end(agent: &Agent, main_signal: u8) {
    // The main process goes first, and decides about its own children. The sandbox ends with it.
    if let Ok(main) = agent.processes.find(&ProcessId::main()).await
        && let Some(pid) = main.with(|process| process.pid)
        && main.signal(agent.children.init.stop_signal(pid, main_signal).into())
    {
        main.until(|process| process.exit()).await;
        return;
    }
    // An interactive shell ignores the first, and a stopped process needs the last.
    for signal in [Signal::SIGTERM, Signal::SIGHUP, Signal::SIGCONT] {
        signal_everyone(signal);
    }
    all_reaped(agent).await;
}

fn signal_everyone(signal: Signal) {
    match kill(Pid::from_raw(-1), signal) {
        Ok(()) | Err(Errno::ESRCH) => {}
        Err(error) => warn!(%error, %signal, "cannot signal the guest's processes"),
    }
}

async fn all_reaped(agent: &Agent) {
    loop {
        let reaped = agent.children.reaped.notified();
        if !cgroup::any_alive() {
            return;
        }
        reaped.await;
    }
}

fn usage(agent: &Agent) -> Result<GuestUsage> {
    let memory = root::memory()?;
    let disk = nix::sys::statvfs::statvfs("/")?;
    Ok(GuestUsage {
        memory_total_bytes: memory.total,
        memory_available_bytes: memory.available,
        disk_total_bytes: disk.blocks() * disk.fragment_size(),
        disk_used_bytes: (disk.blocks() - disk.blocks_free()) * disk.fragment_size(),
        cpu_micros: cgroup::cpu_micros()?,
        tasks: nix::sys::sysinfo::sysinfo()?.process_count().into(),
        output_kept_bytes: agent.processes.kept_bytes(),
    })
}

fn kernel_log() -> Result<Vec<u8>> {
    const READ_ALL: i32 = 3;
    let mut log = vec![0_u8; 512 << 10];
    // SAFETY: the call writes at most that many bytes to the buffer.
    let len = Errno::result(unsafe { libc::klogctl(READ_ALL, log.as_mut_ptr().cast(), log.len() as i32) })?;
    let mut text = Vec::new();
    for line in log[..len as usize].split_inclusive(|byte| *byte == b'\n') {
        // Each line begins with its level, as in `<6>`.
        let start = line.iter().position(|byte| *byte == b'>').map_or(0, |end_of_level| end_of_level + 1);
        text.extend_from_slice(&line[start..]);
    }
    Ok(text)
}
