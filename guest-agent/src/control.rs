//! The control link: the agent announces itself on it, answers the keeper, and tells it what happens.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use berth_protocol::VSOCK_PORT;
use berth_protocol::control::{Answer, GuestUsage, Hello, Notice, Order, Question};
use berth_protocol::frame::Frame;
use berth_protocol::message::{Message, ProcessId};
use berth_runtime::fd::Fd;
use berth_runtime::link::Link;
use berth_runtime::outbox::write_all;
use nix::sys::signal::{Signal, kill};
use nix::sys::time::TimeSpec;
use nix::time::ClockId;
use nix::unistd::Pid;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use vsock::{VMADDR_CID_HOST, VsockStream};

use crate::{Agent, cgroup, processes, root, setup, vsock_buffers};

/// More than all the processes, dials, queries and SSH channels that can have news for a stalled keeper.
const BACKLOG: usize = 64 << 10;

/// Leads to the keeper of this generation. What was meant for an earlier one is dropped with its link.
#[derive(Default)]
pub struct Outbox(Mutex<Option<mpsc::Sender<Message>>>);

impl Outbox {
    pub fn notify(&self, notice: Notice) {
        self.0.lock().iter().for_each(|keeper| _ = keeper.try_send(Message::Notice(notice.clone())));
    }
}

/// The link ends only when the guest has been restored from a snapshot, and then a new keeper awaits it.
pub async fn run(agent: &Arc<Agent>) -> anyhow::Error {
    loop {
        if let Err(error) = serve_generation(agent).await {
            return error;
        }
        agent.network.forget_pending();
    }
}

async fn serve_generation(agent: &Arc<Agent>) -> Result<()> {
    let Link { mut reader, mut writer } =
        vsock_buffers::link(Fd::new(VsockStream::connect_with_cid_port(VMADDR_CID_HOST, VSOCK_PORT)?)?);
    let (keeper, queue) = mpsc::channel(BACKLOG);
    *agent.outbox.0.lock() = Some(keeper.clone());
    writer.queue(Frame::open(&Hello { processes: agent.processes.reports() }))?;
    let listen = async {
        while let Ok(Frame::Message(message)) = reader.next().await {
            let (agent, keeper) = (agent.clone(), keeper.clone());
            tokio::spawn(async move {
                match message {
                    Message::Ask(number, question) => {
                        let answer = answer(&agent, *question).await.map_err(|error| format!("{error:#}"));
                        let _ = keeper.send(Message::Answer(number, answer)).await;
                    }
                    Message::Order(order) => obey(&agent, order).await,
                    _ => {}
                }
            });
        }
    };
    tokio::select! {
        _ = write_all(writer, queue) => {}
        () = listen => {}
    }
    Ok(())
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

async fn answer(agent: &Arc<Agent>, question: Question) -> Result<Answer> {
    match question {
        Question::Time => return Ok(Answer::Time(now())),
        Question::Processes => return Ok(Answer::Processes(agent.processes.reports())),
        Question::Usage => return Ok(Answer::Usage(usage(agent)?)),
        Question::KernelLog => return Ok(Answer::KernelLog(kernel_log()?)),
        Question::Setup(setup) => setup::apply(agent, *setup)?,
        Question::Freeze(frozen) => cgroup::freeze_all(frozen)?,
        Question::Signal(id, signal) => {
            if !processes::find(agent, &id).await?.signal(signal.into()) {
                bail!("process {id} has already exited");
            }
        }
        Question::Shutdown { grace, main_signal } => shut_down(agent, grace, main_signal).await,
    }
    Ok(Answer::Done)
}

async fn obey(agent: &Arc<Agent>, order: Order) {
    match order {
        Order::Kill(id) => processes::find(agent, &id).await.iter().for_each(processes::Handle::kill),
        Order::Forget(id) => agent.processes.forget(&id),
        Order::StepClock { micros } => {
            let right = u64::try_from((now().as_micros() as i64).saturating_add(micros)).unwrap_or(0);
            let _ = ClockId::CLOCK_REALTIME.set_time(TimeSpec::from_duration(Duration::from_micros(right)));
        }
        Order::Reject { dial } => agent.network.reject(dial),
        Order::Resolved { query, response } => agent.network.resolved(query, response),
        Order::Sabotage { task, panic } => _ = agent.supervisor.sabotage(&task, panic),
    }
}

async fn shut_down(agent: &Arc<Agent>, grace: Duration, main_signal: u8) {
    let reaped_until = async |done: &(dyn Fn() -> bool + Sync)| loop {
        let reaped = agent.children.reaped.notified();
        if done() {
            return;
        }
        reaped.await;
    };
    let politely = async {
        // The main process goes first, and decides about its own children. The sandbox ends with it.
        match processes::find(agent, &ProcessId::main()).await.ok().filter(|main| main.signal(main_signal.into())) {
            Some(main) => _ = main.until(|process| process.exit()).await,
            None => {
                // An interactive shell ignores the first, and a stopped process needs the last.
                for signal in [Signal::SIGTERM, Signal::SIGHUP, Signal::SIGCONT] {
                    let _ = kill(Pid::from_raw(-1), signal);
                }
                reaped_until(&|| !cgroup::any_alive()).await;
            }
        }
    };
    let _ = tokio::time::timeout(grace, politely).await;
    cgroup::kill_all();
    let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
    let _ = tokio::time::timeout(Duration::from_secs(5), reaped_until(&|| !cgroup::any_alive())).await;
    // The exits are reported before the answer.
    tokio::task::yield_now().await;
    nix::unistd::sync();
}

fn usage(agent: &Agent) -> Result<GuestUsage> {
    let (memory, disk) = (root::memory()?, nix::sys::statvfs::statvfs("/")?);
    Ok(GuestUsage {
        memory_total_bytes: memory.total,
        memory_available_bytes: memory.available,
        disk_total_bytes: disk.blocks() * disk.fragment_size(),
        disk_used_bytes: (disk.blocks() - disk.blocks_free()) * disk.fragment_size(),
        cpu_micros: cgroup::cpu_micros(),
        tasks: nix::sys::sysinfo::sysinfo()?.process_count().into(),
        output_kept_bytes: agent.processes.kept_bytes(),
    })
}

fn kernel_log() -> Result<Vec<u8>> {
    const READ_ALL: i32 = 3;
    let mut log = vec![0_u8; 512 << 10];
    // SAFETY: the call writes at most that many bytes to the buffer.
    let len = nix::errno::Errno::result(unsafe { libc::klogctl(READ_ALL, log.as_mut_ptr().cast(), log.len() as i32) })?;
    // Each line begins with its level, as in `<6>`.
    let lines = log[..len as usize].split_inclusive(|byte| *byte == b'\n');
    Ok(lines.flat_map(|line| line.splitn(2, |byte| *byte == b'>').last()).flatten().copied().collect())
}
