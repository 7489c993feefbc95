//! Serves one client connection.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use berth_protocol::control::{Answer, Order, Question};
use berth_protocol::ledger::Route;
use berth_protocol::message::{CopyJob, Message, Request};
use berth_runtime::fd::Fd;
use berth_runtime::link::{Link, LinkError};
use nix::sys::socket::{getsockopt, sockopt};
use serde::Serialize;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::exec::{self, Start};
use super::guest::{self, PROBE_PATIENCE};
use super::{Ending, Keeper, snapshot, streams};
use crate::sandbox::call::{self, Call, Envelope};
use crate::stored::Log;
use crate::{ChannelKind, Close, CloseReason, OnDisconnect, ProcessId, Refusal, Side, State, Stats};

/// How long a question that a person is waiting for may take the guest or the vmm.
const ANSWER_PATIENCE: Duration = Duration::from_secs(5);
const SIGNAL_PATIENCE: Duration = Duration::from_secs(60);

/// `_token` is held until the client has had its last word.
pub async fn serve(keeper: Arc<Keeper>, socket: Fd, _token: mpsc::Sender<()>) {
    let own_user =
        getsockopt(&socket, sockopt::PeerCredentials).is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw());
    let mut link = Link::new(socket);
    if !own_user {
        return link.writer.part(Message::Refused(Refusal::other("this sandbox belongs to another user")));
    }
    let call = match link.next().await.and_then(|frame| Ok(Envelope::parse(frame)?)) {
        Ok(Envelope { sandbox, generation, call })
            if (&sandbox, generation) == (&keeper.spec.id, keeper.boot.generation) =>
        {
            call
        }
        Ok(stale) => return link.writer.part(Message::Refused(Refusal::Stale(stale.generation))),
        Err(LinkError::Ended | LinkError::Io(_)) => return,
        Err(error) => {
            keeper.channels.stillborn(&keeper, ChannelKind::Exec, error.blame(Side::Client), |_| {});
            return link.writer.part(error.blame(Side::Client));
        }
    };
    // On the heap, so that an idle connection takes only what its own kind of call needs.
    let outcome = tokio::select! {
        biased;
        outcome = Box::pin(dispatch(&keeper, &mut link, call)) => outcome.map_err(|refusal| Message::Refused(refusal).into()),
        close = keeper.ended() => Err(berth_protocol::frame::Frame::from(close)),
    };
    if let Err(last_word) = outcome {
        let _ = link.send(last_word).await;
    }
}

/// The launcher's connection is like any other, but a tethered sandbox ends with it.
pub async fn serve_launcher(keeper: Arc<Keeper>, socket: Fd, token: mpsc::Sender<()>) {
    let tether = keeper.spec.options.tethered.then(|| socket.clone());
    tokio::spawn(serve(keeper.clone(), socket, token));
    if let Some(tether) = tether {
        tether.hung_up().await;
        keeper.end(Ending::Stop { grace: Duration::from_secs(1), why: "the program that started it is gone".into() });
    }
}

async fn reply(link: &mut Link, answer: impl Serialize) -> Result<(), Refusal> {
    call::reply(link, &answer).await.map_err(Refusal::other)
}

async fn ask(keeper: &Keeper, question: Question, patience: Duration) -> Result<Answer, Refusal> {
    let answer = timeout(patience, keeper.working().await?.guest.ask(question)).await;
    answer.map_err(|_| Refusal::other("the guest does not answer; `berth inspect` shows its state"))?
}

async fn dispatch(keeper: &Arc<Keeper>, link: &mut Link, call: Call) -> Result<(), Refusal> {
    match call {
        Call::Main { view, on_disconnect } => {
            let spec = keeper.spec.options.main.clone().ok_or_else(|| Refusal::NoSuchProcess(ProcessId::main()))?;
            if on_disconnect == OnDisconnect::Kill
                && berth_runtime::relay::unless_hung_up(link.reader.socket(), keeper.booted()).await.is_none()
            {
                keeper.end(Ending::kill("its client is gone"));
                return Ok(());
            }
            exec::serve(keeper, link, ProcessId::main(), Some(Start { spec, durable: false, on_disconnect }), view)
                .await
        }
        Call::Start { id, .. } if id.is_main() || id.is_internal() => {
            Err(Refusal::Other(format!("the process id {id} is reserved; choose another")))
        }
        Call::Start { id, durable, spec, view, on_disconnect } => {
            exec::serve(keeper, link, id, Some(Start { spec, durable, on_disconnect }), view).await
        }
        Call::Attach { id, view } => exec::serve(keeper, link, id, None, view).await,
        Call::Copy(job) => {
            let (CopyJob::Pack { source: path } | CopyJob::Unpack { destination: path }) = &job;
            let target = berth_protocol::channel::clip(&String::from_utf8_lossy(path), 200).to_owned();
            streams::framed(keeper, link, ChannelKind::Copy, Some(target), |_| Request::Copy(job)).await
        }
        Call::Ssh { authorized } => {
            let request = |channel| Request::Ssh { channel, host_seed: keeper.spec.host_seed, authorized };
            streams::framed(keeper, link, ChannelKind::Ssh, None, request).await
        }
        Call::Connect { port } => {
            streams::framed(keeper, link, ChannelKind::Forward, Some(format!("port {port}")), |_| Request::Connect {
                port,
            })
            .await
        }
        Call::Forward(port) => {
            let (port, serve) = keeper.booted().await.and_then(|_| streams::listen(keeper, port))?;
            reply(link, port.host).await?;
            tokio::select! {
                error = serve => link.writer.part(Close::new(CloseReason::Reset, Side::Host).because(error)),
                _ = link.reader.next() => {}
            }
            Ok(())
        }
        Call::Events => follow_events(keeper, link).await.map_err(Refusal::other),
        Call::Ready => {
            keeper.booted().await?;
            if keeper.state() == State::Stopping { keeper.working().await.map(drop) } else { reply(link, ()).await }
        }
        Call::Signal { id, signal } => {
            if keeper.processes.route(&id)? == Route::History {
                return Err(Refusal::Other(format!("process {id} has already ended")));
            }
            ask(keeper, Question::Signal(id, signal), SIGNAL_PATIENCE).await?;
            reply(link, ()).await
        }
        Call::Status => {
            guest::probe(keeper, PROBE_PATIENCE, false).await;
            let status = keeper.status.borrow().clone();
            reply(link, status).await
        }
        Call::Processes => {
            if let Ok(Answer::Processes(reports)) = ask(keeper, Question::Processes, PROBE_PATIENCE).await {
                reports.iter().for_each(|report| keeper.processes.update(keeper, report));
            }
            reply(link, keeper.processes.list()).await
        }
        Call::Channels => reply(link, keeper.channels.list()).await,
        Call::Stats => reply(link, stats(keeper).await?).await,
        Call::KernelLog => match ask(keeper, Question::KernelLog, ANSWER_PATIENCE).await? {
            Answer::KernelLog(text) => reply(link, String::from_utf8_lossy(&text)).await,
            _ => Err(Refusal::other("the guest answered out of turn")),
        },
        Call::Pause(paused) => {
            pause(keeper, paused).await?;
            reply(link, ()).await
        }
        Call::Snapshot(folder) => {
            snapshot::save(keeper, folder).await.map_err(Refusal::other)?;
            reply(link, ()).await
        }
        Call::Stop(grace) => {
            keeper.end(Ending::Stop { grace, why: "it was stopped on request".into() });
            reply(link, ()).await
        }
        Call::Sabotage { task, in_guest: true, panic } => {
            keeper.working().await?.guest.order(Order::Sabotage { task, panic }).await;
            reply(link, ()).await
        }
        Call::Sabotage { task, panic, .. } if keeper.supervisor.sabotage(&task, panic) => reply(link, ()).await,
        Call::Sabotage { .. } => Err(Refusal::other("there is no such task, or this is no debug build")),
    }
}

async fn pause(keeper: &Keeper, paused: bool) -> Result<(), Refusal> {
    let (booted, _alone) = (keeper.booted().await?, keeper.transition.lock().await);
    if paused != (keeper.state() == State::Paused) {
        booted.machine.set_paused(paused).await.map_err(Refusal::other)?;
        keeper.set_state(if paused { State::Paused } else { State::Running }, None);
    }
    Ok(())
}

async fn stats(keeper: &Keeper) -> Result<Stats, Refusal> {
    let booted = keeper.booted().await?;
    let (usage, counters) = tokio::join!(
        ask(keeper, Question::Usage, ANSWER_PATIENCE),
        timeout(ANSWER_PATIENCE, booted.machine.counters())
    );
    Ok(Stats {
        guest: if let Ok(Answer::Usage(usage)) = usage { Some(usage) } else { None },
        machine: counters.ok().and_then(Result::ok),
        open_channels: keeper.channels.list().len(),
        running_processes: keeper.processes.running(),
        host_disk_bytes: keeper.folder.disk().metadata().map_or(0, |disk| disk.blocks() * 512),
        boot_millis: booted.took.as_millis() as u64,
        from_template: booted.from_template,
    })
}

/// The stored log, then each new event. Nothing is logged between the two, because the keeper has one thread.
async fn follow_events(keeper: &Keeper, link: &mut Link) -> Result<(), LinkError> {
    let mut events = keeper.follow_events();
    for part in Log::parts(&keeper.folder.events()).iter().flat_map(std::fs::read) {
        call::queue_bytes(&mut link.writer, part.into())?;
    }
    loop {
        link.writer.flush().await?;
        let close = tokio::select! {
            biased;
            event = events.recv() => match event {
                Ok(line) => {
                    call::queue_bytes(&mut link.writer, line)?;
                    continue;
                }
                Err(_) => Close::new(CloseReason::Limit, Side::Host).because("this reader fell too far behind"),
            },
            _ = keeper.ended() => Close::new(CloseReason::Finished, Side::Host),
            _ = link.reader.next() => return Ok(()),
        };
        return link.send(close).await;
    }
}
