//! Serves one client connection: checks who calls, and routes the call.

use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use berth_model::call::{Call, Envelope};
use berth_model::ledger::IdKind;
use berth_model::{
    Capability, ChannelKind, Close, CloseReason, Code, Error, OnDisconnect, Port, ProcessId, ProcessInfo, Refusal,
    Side, Spec, State, Stats, Transport, View, at,
};
use berth_protocol::{Answer, CopyJob, Frame, Message, Order, Question, Request};
use berth_runtime::fd::Fd;
use berth_runtime::link::{Link, LinkError};
use berth_runtime::supervisor::Supervisor;
use berth_store::SandboxFolder;
use nix::sys::socket::{getsockopt, sockopt};
use serde::Serialize;
use tracing::{debug, warn};

use crate::agent::{Agent, out_of_turn};
use crate::exec::Execs;
use crate::guest::Guest;
use crate::heartbeat::{self, PROBE_TIMEOUT};
use crate::machine::Machine;
use crate::room::Room;
use crate::rules::{ExecRequest, Generation, Need, NewChannel, Presence, RequestId, Start, StopRequest};
use crate::shared::Shared;
use crate::trees::Trees;
use crate::update::Updates;
use crate::{expiry, ports, relay};

/// How long a question that a person is waiting for may take the guest or the vmm.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(60);

type Served = Result<(), Refusal>;

pub struct Server<M> {
    pub guest: Guest<M>,
    pub agent: Agent,
    pub execs: Arc<Execs<M>>,
    pub trees: Trees,
    pub updates: Updates<M>,
    pub room: Arc<Room>,
    pub folder: SandboxFolder,
    pub spec: Spec,
    pub generation: u64,
    pub from_template: bool,
    pub boot_time: OnceLock<Duration>,
    pub supervisor: Arc<Supervisor>,
}

impl<M: Machine> Server<M> {
    fn shared(&self) -> &Shared {
        &self.guest.shared
    }

    pub async fn serve(&self, socket: Fd) {
        let mut client = Link::new(socket);
        let Some(call) = self.read_call(&mut client).await else { return };
        // On the heap, so that an idle connection takes only what its own kind of call needs.
        let last: Frame = tokio::select! {
            biased;
            served = Box::pin(self.dispatch(&mut client, call)) => match served {
                Ok(()) => return,
                Err(refusal) => {
                    debug!(code = %refusal.code(), "refused a call");
                    Message::Refused(refusal).into()
                }
            },
            close = self.shared().finished() => close.into(),
        };
        if let Err(error) = client.send(last).await {
            debug!(%error, "a client left before its answer");
        }
    }

    /// `None` if there is no call to serve, and then the client has been told why.
    async fn read_call(&self, client: &mut Link) -> Option<Call> {
        let peer = getsockopt(client.reader.socket(), sockopt::PeerCredentials);
        if !peer.is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw()) {
            warn!(?peer, "refused a connection from another user");
            client.writer.send_now(Message::Refused(Refusal::new(
                Code::PermissionDenied,
                "this sandbox belongs to another user",
            )));
            return None;
        }
        let envelope = match client.next().await.and_then(|frame| Ok(Envelope::parse(frame)?)) {
            Ok(envelope) => envelope,
            Err(LinkError::Ended | LinkError::Io(_)) => return None,
            Err(error) => {
                let close = error.blame(Side::Client);
                self.shared().reject_channel(NewChannel::of(ChannelKind::Exec), close.clone());
                client.writer.send_now(close);
                return None;
            }
        };
        client.writer.set_version(envelope.protocol.agree().version);
        if envelope.sandbox != self.spec.id || envelope.generation != self.generation {
            client.writer.send_now(Message::Refused(Refusal::Stale(envelope.generation)));
            return None;
        }
        Some(envelope.call)
    }

    async fn dispatch(&self, client: &mut Link, call: Call) -> Served {
        let shared = self.shared();
        match call {
            Call::Main { view, on_disconnect } => self.start_main(client, view, on_disconnect).await,
            Call::Start { id, .. } if id.is_main() || id.is_internal() => {
                Err(Refusal::new(Code::InvalidArgument, format!("the process id {id} is reserved; choose another")))
            }
            Call::Start { id, durable, mut spec, view, on_disconnect } => {
                // The file of variables that a secret was taken from may be given again.
                let secrets = self.updates.secrets.list();
                spec.env.retain(|(name, _)| secrets.iter().all(|secret| secret.name != *name));
                let id_kind = if durable { IdKind::Chosen } else { IdKind::Random };
                self.exec(client, ExecRequest { id, start: Some(Start { spec, id_kind, on_disconnect }), view }).await
            }
            Call::Attach { id, view } => self.exec(client, ExecRequest { id, start: None, view }).await,
            Call::Copy(job) => self.copy(client, job).await,
            Call::Ssh { authorized } => {
                let host_seed = self.spec.host_seed;
                let new = NewChannel::of(ChannelKind::Ssh);
                relay::serve_frames(&self.guest, client, new, |id| Request::Ssh {
                    channel: id.0,
                    host_seed,
                    authorized,
                })
                .await
            }
            Call::Connect { port } => {
                relay::serve_frames(&self.guest, client, ports::new_channel(port, Transport::Tcp), |_| {
                    Request::Connect { port }
                })
                .await
            }
            Call::Forward(port) => self.forward(client, port).await,
            Call::Events => self.follow_events(client).await,
            Call::Ready => reply(client, shared.admit(Need::Staying).await?).await,
            Call::Signal { id, signal } => reply(client, self.signal(id, signal).await?).await,
            Call::Status => {
                heartbeat::probe(shared, &self.agent).await;
                reply(client, shared.journal(|journal| journal.mended_status())).await
            }
            Call::Processes => reply(client, self.processes().await).await,
            Call::Channels => reply(client, shared.read(Generation::channels)).await,
            Call::Stats => reply(client, self.stats().await?).await,
            Call::KernelLog => reply(client, self.kernel_log().await?).await,
            Call::Pause(paused) => self.reply_to(client, shared.update(|rules| rules.request_pause(paused))).await,
            Call::Snapshot(folder) => {
                self.reply_to(client, shared.update(|rules| rules.request_snapshot(folder))?).await
            }
            Call::SnapshotDisk(folder) => {
                self.reply_to(client, shared.update(|rules| rules.request_disk_snapshot(folder))).await
            }
            Call::Suspend => self.reply_to(client, shared.update(Generation::request_suspension)?).await,
            Call::Update(changes) => reply(client, self.updates.apply(&changes).await?).await,
            Call::Tasks => reply(client, self.trees.tasks().await?).await,
            Call::SignalTree { id, signal } => reply(client, self.trees.signal(&id, signal).await?).await,
            Call::Retire(id) => reply(client, self.trees.retire(&id).await?).await,
            Call::Process(id) => {
                reply(client, shared.read(|rules| rules.ledger().get(&id).map(ProcessInfo::from))).await
            }
            Call::Lease(term) => reply(client, expiry::set_lease(shared, term)?).await,
            Call::Stop(grace) => reply(client, self.stop(grace).await?).await,
            Call::Sabotage { task, in_guest, panic } => {
                reply(client, self.sabotage(task, in_guest, panic).await?).await
            }
            Call::Unknown(name) => Err(Error::outdated(&shared.read(|rules| rules.name().clone()), &name).into()),
        }
    }

    async fn exec(&self, client: &mut Link, request: ExecRequest) -> Served {
        self.execs.serve(client, request).await
    }

    async fn copy(&self, client: &mut Link, job: CopyJob) -> Served {
        let _exporter = job.freezes().then(|| self.shared().arrive(Presence::Exporter));
        let new = NewChannel::to(ChannelKind::Copy, &String::from_utf8_lossy(job.path()));
        relay::serve_frames(&self.guest, client, new, |_| Request::Copy(job)).await
    }

    async fn start_main(&self, client: &mut Link, view: View, on_disconnect: OnDisconnect) -> Served {
        let spec = self.spec.options.main.clone().ok_or_else(|| Refusal::NoSuchProcess(ProcessId::main()))?;
        let start = Some(Start { spec, id_kind: IdKind::Random, on_disconnect });
        self.exec(client, ExecRequest { id: ProcessId::main(), start, view }).await
    }

    async fn reply_to(&self, client: &mut Link, request: RequestId) -> Served {
        reply(client, self.shared().until(|rules| rules.take_reply(request)).await?).await
    }

    async fn ask(&self, timeout: Duration, question: Question) -> Result<Answer, Refusal> {
        self.shared().admit(Need::Awake).await?;
        self.agent.ask_within(timeout, question).await
    }

    /// Returns once the disk is flushed and the machine is gone.
    async fn stop(&self, grace: Duration) -> Served {
        let shared = self.shared();
        // A stop that would have to wait for room is better refused while the processes still run.
        if shared.read(Generation::state) == State::Running && self.agent.has(Capability::Flush) {
            tokio::select! {
                flushed = self.agent.ask_within(ANSWER_TIMEOUT, Question::Flush) => debug!(?flushed, "flushed before a stop"),
                _ = shared.until(|rules| rules.stop_result()) => {}
            }
        }
        if let Some(result) = shared.read(Generation::stop_result) {
            return result;
        }
        shared.update(|rules| rules.request_stop(StopRequest { grace, why: "it was stopped on request".into() }));
        shared.until(|rules| rules.stop_result()).await
    }

    async fn signal(&self, id: ProcessId, signal: u8) -> Served {
        self.shared().read(|rules| rules.may_signal(&id))?;
        self.shared().admit(Need::Working).await?;
        self.ask(SIGNAL_TIMEOUT, Question::Signal(id, signal)).await.map(drop)
    }

    /// The counts of bytes are the last that were heard, if the guest cannot answer now.
    async fn processes(&self) -> Vec<ProcessInfo> {
        if let Ok(Answer::Processes(reports)) = self.ask(PROBE_TIMEOUT, Question::Processes).await {
            self.shared().update(|rules| reports.iter().for_each(|report| rules.process_reported(report)));
        }
        self.shared().read(|rules| rules.ledger().records().into_iter().map(ProcessInfo::from).collect())
    }

    async fn kernel_log(&self) -> Result<String, Refusal> {
        match self.ask(ANSWER_TIMEOUT, Question::KernelLog).await? {
            Answer::KernelLog(text) => Ok(String::from_utf8_lossy(&text).into()),
            _ => Err(out_of_turn()),
        }
    }

    async fn stats(&self) -> Result<Stats, Refusal> {
        self.shared().admit(Need::Booted).await?;
        let (usage, counters) = tokio::join!(
            self.ask(ANSWER_TIMEOUT, Question::Usage),
            tokio::time::timeout(ANSWER_TIMEOUT, self.guest.machine.counters())
        );
        let disk = self.folder.disk().metadata().map_err(at(self.folder.disk()))?;
        Ok(Stats {
            guest: if let Ok(Answer::Usage(usage)) = usage { Some(usage) } else { None },
            machine: if let Ok(Ok(counters)) = counters { Some(counters) } else { None },
            open_channels: self.shared().read(|rules| rules.channels().len()),
            running_processes: self.shared().read(|rules| rules.ledger().running()),
            host_disk_bytes: disk.blocks() * 512,
            boot_millis: self.boot_time.get().map_or(0, |time| time.as_millis() as u64),
            from_template: self.from_template,
        })
    }

    /// Listens for as long as the client stays.
    async fn forward(&self, client: &mut Link, port: Port) -> Served {
        self.shared().admit(Need::Booted).await?;
        let listener = ports::Listener::bind(port)?;
        let _forwarder = self.shared().arrive(Presence::Forwarder);
        reply(client, listener.address()).await?;
        tokio::select! {
            error = listener.serve(self.guest.clone()) => {
                client.writer.send_now(Close::new(CloseReason::Reset, Side::Host).because(error));
            }
            _ = client.reader.next() => {}
        }
        Ok(())
    }

    /// Sends the stored log, then each new event.
    async fn follow_events(&self, client: &mut Link) -> Served {
        let (mut lines, mut events) = self.shared().journal(|journal| journal.follow())?;
        let close = loop {
            client.writer.queue_output(lines);
            client.writer.flush().await.map_err(left)?;
            lines = tokio::select! {
                biased;
                event = events.recv() => match event {
                    Ok(line) => line,
                    Err(_) => break Close::new(CloseReason::Limit, Side::Host).because("this reader fell too far behind"),
                },
                _ = self.shared().finished() => break Close::new(CloseReason::Finished, Side::Host),
                _ = client.reader.next() => return Ok(()),
            };
        };
        client.send(close).await.map_err(left)
    }

    async fn sabotage(&self, task: String, in_guest: bool, panic: bool) -> Served {
        if in_guest {
            self.shared().admit(Need::Working).await?;
            self.agent.order(Order::Sabotage { task, panic }).await;
        } else if !self.supervisor.sabotage(&task, panic) {
            return Err(Refusal::new(Code::Unsupported, "there is no such task, or this is no debug build"));
        }
        Ok(())
    }
}

fn left(error: impl std::fmt::Display) -> Refusal {
    Refusal::new(Code::Disconnected, error)
}

async fn reply(client: &mut Link, answer: impl Serialize) -> Served {
    let json = serde_json::to_vec(&answer).map_err(|error| Refusal::new(Code::SystemError, error))?;
    client.writer.queue_output(json.into());
    client.send(Close::new(CloseReason::Finished, Side::Host)).await.map_err(left)
}
