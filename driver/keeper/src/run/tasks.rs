//! Starts a generation's tasks, each with what it needs, and waits for the outcome.

use std::convert::Infallible;
use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use berth_model::call::{Boot, BootKind};
use berth_model::{Code, Error, Result, Spec, State};
use berth_protocol::Message;
use berth_runtime::accept;
use berth_runtime::fd::Fd;
use berth_runtime::link::Link;
use berth_runtime::relay::unless_hung_up;
use berth_runtime::supervisor::Supervisor;
use berth_store::{Home, SandboxFolder, SavedMachine};
use tokio::sync::{Mutex, mpsc, watch};
use tracing::debug;

use crate::agent::Agent;
use crate::boot::{Booting, Origin, boot_failure};
use crate::calls::Server;
use crate::egress::{Egress, Names, Router};
use crate::exec::Execs;
use crate::guest::Guest;
use crate::machine::{Death, Machine};
use crate::notices::ControlLink;
use crate::recorder::Recorder;
use crate::room::Room;
use crate::rules::{Generation, Need, Outcome, StopRequest};
use crate::secrets::Secrets;
use crate::sessions::Sessions;
use crate::shared::Shared;
use crate::steps::{self, Steps};
use crate::trees::Trees;
use crate::update::Updates;
use crate::{expiry, heartbeat, pod, ports};

/// What clients get to take their last frame, once the generation has ended.
const LAST_FRAME_TIMEOUT: Duration = Duration::from_millis(500);
const DNS_PORT: u16 = 53;
const TETHER_GRACE: Duration = Duration::from_secs(1);

/// Where connections come from.
pub struct Clients {
    listener: Fd,
    /// The connection that the keeper was born with.
    launcher: Fd,
}

impl Clients {
    pub fn new(listener: UnixListener, launcher: OwnedFd) -> io::Result<Self> {
        Ok(Self { listener: Fd::new(listener)?, launcher: Fd::new(launcher)? })
    }
}

/// The connections that are being served. Each holds a sender, so the channel closes when the last has ended.
pub struct Connections {
    sender: mpsc::Sender<()>,
    all_ended: mpsc::Receiver<()>,
}

impl Connections {
    pub async fn drain(mut self) {
        drop(self.sender);
        if tokio::time::timeout(LAST_FRAME_TIMEOUT, self.all_ended.recv()).await.is_err() {
            debug!("some clients did not take their last frame");
        }
    }
}

pub struct Tasks<M> {
    server: Arc<Server<M>>,
    outbox: mpsc::Receiver<Message>,
    resolvers: Vec<SocketAddr>,
    home: Home,
    is_new: bool,
    /// Its disk is not used again, so nobody needs to wait for its machine to be gone.
    is_disposable: bool,
    /// What this generation resumes.
    snapshot: Option<SavedMachine>,
}

impl<M: Machine> Tasks<M> {
    pub fn new(shared: Shared, machine: M, folder: SandboxFolder, spec: Spec, boot: &Boot, origin: &Origin) -> Self {
        shared.journal(|journal| journal.status.vmm_pid = machine.vmm_pid());
        let (agent, outbox) = Agent::new();
        let guest = Guest { shared, machine: Arc::new(machine) };
        let room = Arc::new(Room::new(&folder));
        let recorder = Recorder::new(guest.clone(), agent.clone(), room.clone());
        let supervisor = Arc::<Supervisor>::default();
        let updates = Updates {
            guest: guest.clone(),
            folder: folder.clone(),
            engine: boot.engine,
            supervisor: supervisor.clone(),
            ports: Mutex::default(),
            policy: watch::Sender::new(spec.options.policy()),
            secrets: Arc::new(Secrets::new(folder.clone(), agent.clone())),
        };
        let own_resolvers: Vec<_> =
            spec.options.dns.iter().map(|address| SocketAddr::new(*address, DNS_PORT)).collect();
        let snapshot = match boot.kind {
            BootKind::Usual => boot.snapshot.as_ref().map(SavedMachine::at),
            BootKind::Wake => Some(folder.woken()),
            BootKind::DiskOnly | BootKind::Helper => None,
        };
        let is_disposable = spec.options.auto_remove && boot.kind != BootKind::Helper;
        let server = Server {
            trees: Trees::new(guest.shared.clone(), agent.clone()),
            updates,
            execs: Arc::new(Execs { guest: guest.clone(), recorder, folder: folder.clone() }),
            guest,
            agent,
            room,
            folder,
            spec,
            generation: boot.generation,
            from_template: matches!(origin, Origin::Template(_)),
            boot_time: OnceLock::new(),
            supervisor,
        };
        Self {
            server: Arc::new(server),
            outbox,
            resolvers: if own_resolvers.is_empty() { boot.resolvers.clone() } else { own_resolvers },
            home: Home::new(boot.home.clone()),
            is_new: boot.new,
            is_disposable,
            snapshot,
        }
    }

    /// Runs a task whose end crashes the sandbox.
    pub fn supervise(&self, name: &str, task: impl Future<Output = impl Display> + Send + 'static) {
        self.server.supervisor.watch(name, task);
    }

    pub async fn publish(&self, listeners: Vec<ports::Listener>) {
        let Server { guest, updates, supervisor, .. } = &*self.server;
        let mut ports = updates.ports.lock().await;
        ports.serve(listeners, guest, supervisor);
        guest.shared.journal(|journal| journal.status.ports = ports.list());
    }

    pub fn accept(&self, Clients { listener, launcher }: Clients) -> Connections {
        let (sender, all_ended) = mpsc::channel(1);
        let server = self.server.clone();
        let weak_sender = sender.downgrade();
        let serve = move |socket: Fd| {
            // A connection that comes after the end is dropped.
            let Some(sender) = weak_sender.upgrade() else { return };
            let server = server.clone();
            tokio::spawn(async move {
                server.serve(socket).await;
                drop(sender);
            });
        };
        if self.server.spec.options.tethered {
            tokio::spawn(stop_with_launcher(self.server.guest.shared.clone(), launcher.clone()));
        }
        if self.is_new {
            tokio::spawn(abandon_with_launcher(self.server.guest.shared.clone(), launcher.clone()));
        }
        serve(launcher);
        self.supervise("listener", async move { accept::serve(&listener, serve).await });
        Connections { sender, all_ended }
    }

    /// Boots the guest, and returns once the rules have an outcome and the machine is gone.
    pub async fn run(self, agent_link: Link, origin: Origin, began: Instant) {
        let server = self.server.clone();
        let Guest { shared, machine } = &server.guest;
        let is_disposable = self.is_disposable;
        // A sandbox that is removed at its end has no need to flush.
        if !server.spec.options.auto_remove {
            server.room.take_reserve();
        }
        self.supervise("room", server.room.clone().manage(shared.clone()));
        let outcome = tokio::select! {
            biased;
            outcome = shared.until(|rules| rules.outcome().cloned()) => outcome,
            death = machine.death() => machine_died(shared, &**machine, death),
            death = server.supervisor.death() => Outcome::crashed(Code::SystemError, format!("in the keeper, {death}")),
            Err(error) = self.live(agent_link, origin, began) => crashed(&error),
            never = server.room.serve_machine(&**machine) => match never {},
            never = heartbeat::watch_for_halt(shared, &**machine) => match never {},
        };
        shared.end(outcome);
        if is_disposable {
            machine.abandon().await;
        } else {
            machine.destroy();
        }
        server.room.release_reserve();
        // Output that had left the guest still waits in its sockets.
        let recorded = shared.until(|rules| (!rules.has_recordings()).then_some(()));
        if tokio::time::timeout(LAST_FRAME_TIMEOUT, recorded).await.is_err() {
            debug!("some recordings did not end with the machine");
        }
    }

    async fn live(self, mut agent_link: Link, origin: Origin, began: Instant) -> Result<Infallible> {
        let Server { guest, agent, execs, folder, spec, supervisor, boot_time, updates, .. } = &*self.server;
        let written = spec.options.named_volumes.iter().filter(|volume| !volume.read_only);
        let volumes = written.map(|volume| self.home.volumes().open(&volume.name)).collect::<Result<_>>()?;
        let Guest { shared, machine } = guest;
        let disk_inode = steps::inode(&folder.disk())?;
        if let Origin::Template(Some(template)) = &origin {
            let (template, guest) = (template.clone(), guest.clone());
            tokio::spawn(async move { template.learn_working_set(&guest.shared, &*guest.machine).await });
        }
        let uses_hosts_resolvers = self.resolvers.is_empty();
        let booting = Booting { shared, machine: &**machine, agent, folder, spec, origin, uses_hosts_resolvers };
        tokio::try_join!(booting.greet(&mut agent_link), updates.secrets.configure(&spec.options))?;
        updates.secrets.check_guest(&spec.options)?;
        let names = self.snapshot.as_ref().map(Names::restore).unwrap_or_default();
        let router = Router::new(self.resolvers, names.clone(), spec.options.proxy.clone());
        let egress =
            Egress::new(guest.clone(), agent.clone(), updates.policy.subscribe(), router, updates.secrets.clone());
        let control =
            ControlLink::new(shared.clone(), agent.clone(), egress, Sessions::new(execs.clone(), agent.clone()));
        if spec.options.pod.as_ref().is_some_and(|pod| pod.network_namespace.is_some()) {
            tokio::spawn(pod::publish(guest.clone(), control.listening()));
        }
        supervisor.watch("control", control.serve(agent_link, self.outbox));
        booting.set_up().await?;
        updates.secrets.tell_new_guest(&spec.options).await?;
        if let Some(pod) = &spec.options.pod {
            supervisor.watch("copies", pod::Copies::send(agent.clone(), pod).await?.keep_current());
        }

        boot_time.get_or_init(|| began.elapsed());
        supervisor.watch("heartbeat", heartbeat::run(shared.clone(), agent.clone()));
        supervisor.watch("recorder", execs.recorder.clone().run());
        expiry::set(shared, spec.options.expiry, true);
        expiry::set_lease(shared, folder.lease()?)?;
        supervisor.watch("expiry", expiry::run(shared.clone()));
        shared.update(Generation::booted);
        let stop_signal = spec.options.stop_signal.unwrap_or(libc::SIGTERM as u8);
        let steps = Steps {
            shared: shared.clone(),
            machine: machine.clone(),
            agent: agent.clone(),
            folder: folder.clone(),
            volumes,
            disk_inode,
            names,
            stop_signal,
            pod: spec.options.pod.clone(),
        };
        Ok(steps.run().await)
    }
}

fn crashed(error: &Error) -> Outcome {
    Outcome::crashed(error.code(), error)
}

fn machine_died(shared: &Shared, machine: &impl Machine, death: Death) -> Outcome {
    match death {
        _ if shared.read(Generation::state) == State::Starting => crashed(&boot_failure(machine, death)),
        Death::Host(_) => Outcome::crashed(Code::MachineFailed, death),
        Death::GuestFailed(_) | Death::GuestReset | Death::GuestHalted => Outcome::crashed(Code::GuestFailed, death),
    }
}

async fn stop_with_launcher(shared: Shared, launcher: Fd) {
    launcher.hung_up().await;
    let stop = StopRequest { grace: TETHER_GRACE, why: "the program that started it is gone".into() };
    shared.update(|rules| rules.request_stop(stop));
}

/// Nobody would know of a new sandbox whose maker was interrupted, so it does not finish its boot.
async fn abandon_with_launcher(shared: Shared, launcher: Fd) {
    if unless_hung_up(&launcher, shared.admit(Need::Booted)).await.is_none() {
        shared.end(Outcome::stopped("its client is gone"));
    }
}
