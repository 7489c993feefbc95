//! The keeper's real tasks, on a machine and an agent that do as the test says.

use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Instant;

use berth_model::call::{Boot, Call, Envelope};
use berth_model::ledger::Ledger;
use berth_model::{
    CloseReason, Code, Engine, Error, LogLevel, MachineCounters, Name, Options, Protocol, Result, Spec, State, Status,
};
use berth_protocol::{Answer, Frame, Hello, Message, Order, Question, Request};
use berth_runtime::fd::Fd;
use berth_runtime::link::Link;
use berth_store::{Home, SandboxFolder, SavedMachine};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::tasks::{Clients, Tasks};
use crate::boot::Origin;
use crate::journal::Journal;
use crate::machine::{Death, Machine};
use crate::rules::{ChannelLimits, Config, Generation, Recorded};
use crate::shared::Shared;

/// What the machine and the agent were told, in order.
type Heard = Arc<Mutex<Vec<&'static str>>>;

#[derive(Clone, Copy)]
enum OnSave {
    FindTheDiskFull,
    Die,
}

struct FakeMachine {
    heard: Heard,
    on_save: OnSave,
    died: Notify,
}

impl Machine for FakeMachine {
    async fn open(&self, _: &Request) -> io::Result<Link> {
        Err(io::ErrorKind::ConnectionRefused.into())
    }

    async fn set_paused(&self, paused: bool) -> Result {
        self.heard.lock().push(if paused { "pause" } else { "resume" });
        Ok(())
    }

    async fn wake(&self) -> Result {
        self.set_paused(false).await
    }

    async fn disk_full(&self) {
        std::future::pending().await
    }

    async fn retry_disk(&self) -> Result {
        Ok(())
    }

    async fn end_if_halted(&self) -> Result {
        Ok(())
    }

    async fn show_volumes(&self) -> Result {
        Ok(())
    }

    async fn save(&self, _: &SavedMachine) -> Result {
        self.heard.lock().push("save");
        match self.on_save {
            OnSave::FindTheDiskFull => Err(Error::new(Code::NoSpace, "the disk is full")),
            OnSave::Die => {
                self.died.notify_one();
                std::future::pending().await
            }
        }
    }

    async fn save_working_set(&self, _: &std::path::Path) -> Result {
        Ok(())
    }

    async fn counters(&self) -> Result<MachineCounters> {
        Ok(MachineCounters::default())
    }

    async fn death(&self) -> Death {
        self.died.notified().await;
        Death::Host("the vmm was killed".into())
    }

    fn destroy(&self) {
        self.heard.lock().push("destroy");
    }

    fn vmm_pid(&self) -> Option<i32> {
        None
    }

    fn console_tail(&self) -> Vec<String> {
        Vec::new()
    }
}

async fn fake_agent(mut link: Link, protocol: Protocol, heard: Heard) {
    link.send(Hello { processes: Vec::new(), protocol }.frame()).await.unwrap();
    while let Ok(Frame::Message(message)) = link.next().await {
        match message {
            Message::Order(Order::Agree(_)) => heard.lock().push("agree"),
            Message::Ask(number, question) => {
                match *question {
                    Question::Setup(_) => heard.lock().push("set up"),
                    Question::Freeze(frozen) => heard.lock().push(if frozen { "freeze" } else { "thaw" }),
                    _ => {}
                }
                link.send(Message::Answer(number, Ok(Answer::Done))).await.unwrap();
            }
            other => panic!("{other:?}"),
        }
    }
}

fn link_to(far_end: impl FnOnce(UnixStream)) -> Link {
    let (near, far) = UnixStream::pair().unwrap();
    far_end(far);
    Link::new(Fd::new(near).unwrap())
}

fn tasks_for(folder: &SandboxFolder, machine: FakeMachine) -> (Shared, Tasks<FakeMachine>) {
    let name = folder.name().clone();
    let config = Config {
        name: name.clone(),
        generation: 1,
        has_main: false,
        writes_elsewhere: false,
        obstacle_to_snapshots: None,
        obstacle_to_suspending: None,
        auto_remove: false,
        waits_for_room: true,
        recorded: Recorded::None,
        limits: ChannelLimits::for_descriptors(1024),
    };
    let spec = Spec::new("id".into(), name.clone(), Options::default());
    let boot = Boot {
        home: Default::default(),
        name,
        generation: 1,
        engine: Engine::Kvm,
        kernel: Default::default(),
        resolvers: Vec::new(),
        snapshot: None,
        kind: Default::default(),
        new: true,
        log_level: LogLevel::Off,
        protocol: Protocol::current(),
    };
    let journal = Journal::open(folder.clone(), Status { state: State::Starting, ..Status::default() }, 0).unwrap();
    let shared = Shared::new(Generation::new(config, Ledger::default()), journal);
    (shared.clone(), Tasks::new(shared, machine, folder.clone(), spec, &boot, &Origin::Cold(None)))
}

/// Boots a sandbox and asks for a snapshot. Returns the answer, the stored state, and what was heard until then.
async fn snapshot(agent: Protocol, on_save: OnSave) -> (Frame, State, Vec<&'static str>) {
    let home = tempfile::tempdir().unwrap();
    let folder = Home::new(home.path().into()).sandbox(&"s".parse::<Name>().unwrap());
    std::fs::create_dir_all(folder.path()).unwrap();
    let heard = Heard::default();
    let (shared, tasks) = tasks_for(&folder, FakeMachine { heard: heard.clone(), on_save, died: Notify::new() });
    let listener = UnixListener::bind(home.path().join("socket")).unwrap();
    let mut connections = None;
    let mut client = link_to(|far| connections = Some(tasks.accept(Clients::new(listener, far.into()).unwrap())));
    let control = link_to(|far| _ = tokio::spawn(fake_agent(Link::new(Fd::new(far).unwrap()), agent, heard.clone())));
    let keeper = async {
        tasks.run(control, Origin::Cold(None), Instant::now()).await;
        shared.finish();
        std::future::pending().await
    };

    let call = Envelope::new("id".into(), 1, Call::Snapshot(home.path().into()));
    client.send(call.frame().unwrap()).await.unwrap();
    let answer = tokio::select! {
        answer = client.next() => answer.unwrap(),
        never = keeper => never,
    };
    let heard = heard.lock().clone();
    (answer, folder.written_status().unwrap().state, heard)
}

#[tokio::test]
async fn a_snapshot_that_finds_no_room_is_refused_with_that_code_and_the_guest_goes_on() {
    let (answer, state, heard) = snapshot(Protocol::current(), OnSave::FindTheDiskFull).await;
    assert!(matches!(&answer, Frame::Message(Message::Refused(why)) if why.code() == Code::NoSpace), "{answer:?}");
    assert_eq!(heard, ["agree", "set up", "freeze", "pause", "save", "resume", "thaw"]);
    assert_eq!(state, State::Running);
}

#[tokio::test]
async fn a_machine_that_dies_during_a_snapshot_is_destroyed_before_the_caller_hears_of_it() {
    let (answer, state, heard) = snapshot(Protocol::current(), OnSave::Die).await;
    match answer {
        Frame::Message(Message::Refused(why)) => assert_eq!(why.code(), Code::MachineFailed),
        Frame::Close(close) => assert_eq!(close.reason, CloseReason::SandboxCrashed),
        other => panic!("{other:?}"),
    }
    assert_eq!((state, heard.last()), (State::Crashed, Some(&"destroy")));
}

#[tokio::test]
async fn an_agent_of_version_one_is_sent_nothing_that_it_cannot_read() {
    let (_, _, heard) = snapshot(Protocol::default(), OnSave::FindTheDiskFull).await;
    assert_eq!(heard[0], "set up");
}
