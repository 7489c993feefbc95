//! A program written against the released library. It must compile and run against every later one, unchanged.
//!
//! So each type that the release left exhaustive is spelled out whole: a new field or variant breaks this program as
//! it would break a user's. `scripts/compat` also builds it against the release itself.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth::image::{self, Digest, Image, Progress, Reference, Silent, Source, Store};
use berth::net::dns::{Resolution, resolve, system_resolvers};
use berth::net::policy::{Verdict, own_addresses};
use berth::{
    Account, Berth, ChannelInfo, ChannelKind, ChannelState, Close, CloseReason, Engine, EngineChoice, Error, Event,
    Events, Exec, ExitStatus, Fixtures, Forward, GuestFile, Happening, Input, Name, Network, Offsets, OnDisconnect,
    Options, Output, Port, Position, Process, ProcessEvent, ProcessId, ProcessInfo, ProcessSpec, ProcessState, Refusal,
    Remote, Rule, Sandbox, SandboxInfo, Settings, Side, SnapshotInfo, State, Stats, Stream, Streams, View, Volume,
    WindowSize, kernel, ssh, text,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

type Outcome<T = ()> = berth::Result<T, Box<dyn std::error::Error>>;

const GRACE: Duration = Duration::from_secs(1);

#[allow(dead_code, reason = "the end-to-end tests have this file as a module")]
fn main() -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(run(Berth::from_env()?.settings().clone(), &std::env::current_dir()?))
}

/// `folder` is empty, and may be written to.
pub async fn run(settings: Settings, folder: &Path) -> Outcome {
    let berth = Berth::new(every_setting(settings));
    helpers(&berth, folder)?;
    network().await?;
    let image = images(&berth, folder)?;
    let sandbox = berth.create(&image, every_option(&berth)?).await?;
    processes(&sandbox).await?;
    streams(&sandbox).await?;
    connections(&sandbox, folder).await?;
    listings(&berth, &sandbox).await?;
    snapshots(&berth, &sandbox).await?;
    lifecycle(&berth, sandbox, &image).await?;
    assert_eq!(berth.images().remove("builtin")?.len(), 1);
    Ok(())
}

fn every_setting(given: Settings) -> Settings {
    Settings {
        home: given.home,
        cache: given.cache,
        config: given.config,
        program: given.program,
        engine: given.engine,
        kernel: given.kernel,
        busybox: given.busybox,
        cpus: 1,
        memory: 256 << 20,
        disk: 64 << 20,
        net: Network::none(),
        resolvers: Vec::new(),
        insecure_registries: Vec::new(),
        max_image_size: given.max_image_size,
        supervisor: None,
        supervisor_image: given.supervisor_image,
        gateway_allow: Vec::new(),
        keep_running: false,
        metrics: None,
    }
}

fn every_option(berth: &Berth) -> Outcome<Options> {
    let defaults = berth.options();
    let fixtures = Fixtures {
        tmpfs: Vec::new(),
        links: Vec::new(),
        account: Some(Account { name: "worker".into(), id: 1234, home: "/home/worker".into() }),
        files: vec![GuestFile { path: "/greeting".into(), mode: 0o644, text: "hello".into() }],
        hosts: Vec::new(),
        sysctls: Vec::new(),
        host_ports: Vec::new(),
    };
    let options = Options {
        name: Some("api".parse()?),
        cpus: defaults.cpus,
        memory: defaults.memory,
        disk: defaults.disk,
        env: vec![("WHO".into(), "world".into())],
        workdir: None,
        user: None,
        hostname: None,
        ports: Vec::new(),
        volumes: Vec::new(),
        network: Network { public: false, allow: Vec::new() },
        labels: BTreeMap::from([("made".into(), "here".into())]),
        engine: defaults.engine,
        kernel: defaults.kernel,
        cold: false,
        main: None,
        stop_signal: None,
        auto_remove: false,
        tethered: false,
        fixtures,
        uploads: Vec::new(),
    };
    options.check()?;
    Ok(options)
}

fn helpers(berth: &Berth, folder: &Path) -> Outcome {
    let settings = berth.settings();
    assert!(kernel::find(settings, None)?.is_file());
    assert!(kernel::cached(settings).starts_with(&settings.cache) && kernel::CONFIG.contains("CONFIG_"));
    let _build = |settings: &Settings| -> berth::Result<PathBuf> { kernel::build(settings, None, false, |_: &str| {}) };
    let _load: fn() -> berth::Result<Settings> = Settings::load;
    assert!(!ssh::options(settings)?.is_empty() && ssh::SUFFIX.starts_with('.'));
    assert_eq!((text::size("1k")?, text::signal("TERM")?), (1024, 15));
    assert!(!text::plain("\x1b").contains('\x1b'));
    let file = folder.join("env");
    std::fs::write(&file, "A=b\n")?;
    assert_eq!(text::env_file(&file)?.pop(), text::variable(text::read(&file)?.trim())?);
    let Volume { host, guest, read_only } = format!("{}:/in:ro", folder.display()).parse()?;
    assert!(host.is_dir() && guest == "/in" && read_only);
    match ("emulated".parse()?, EngineChoice::Emulated.resolve()?.0) {
        (EngineChoice::Emulated, Engine::Emulated) => Ok(()),
        (EngineChoice::Auto | EngineChoice::Kvm, _) | (_, Engine::Kvm) => Err("the wrong engine".into()),
    }
}

async fn network() -> Outcome {
    let rule: Rule = "example.com".parse()?;
    let network = Network::only(vec![rule]);
    assert!(network.may_resolve("example.com") && network.default_rule() != Network::public().default_rule());
    let Verdict { dial, name, rule } = network.decide("10.0.0.1:80".parse()?, &[], &own_addresses()?);
    assert!(dial.is_none() && name.is_none() && !rule.is_empty());
    let query = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x01a\0\0\x01\0\x01";
    let Resolution { response, name, denied, addresses } = resolve(query, true, &"none".parse()?, &[]).await;
    assert!(!response.is_empty() && name == "a" && denied && addresses.is_empty());
    let _resolvers: fn() -> Vec<std::net::SocketAddr> = system_resolvers;
    Ok(())
}

struct Cancelling;

impl Progress for Cancelling {
    fn layer(&self, _stage: &'static str, _digest: &Digest, _done: u64, _total: u64) {}

    fn cancelled(&self) -> bool {
        true
    }
}

fn images(berth: &Berth, folder: &Path) -> Outcome<Image> {
    let image::Options { max_bytes, insecure_registries, certificate_folders, login, busybox } = berth.image_options();
    assert!(image::find_busybox(&busybox).is_some());
    let options = image::Options { max_bytes, insecure_registries, certificate_folders, login, busybox };
    let store = Store::new(folder.join("store"), options);
    assert!(store.load(&folder.join("absent"), &Cancelling).is_err());
    let Image { record, disk: path } = store.pull(&Source::Builtin, &Silent)?;
    let image::Record { version: 1, name, id, disk, size, stored_at: _, config, accounts: [passwd, _] } = record else {
        return Err("the wrong format".into());
    };
    let image::Config { entrypoint: _, cmd: _, env: _, working_dir: _, user: _, stop_signal: _ } = config;
    assert!(path.is_file() && size > 0 && name == "builtin" && passwd.contains("root") && id != Digest::of(b""));
    assert_eq!((disk.hex().len(), store.list()?.len(), store.prune(true)?.len()), (64, 1, 1));
    assert!(store.find(&Source::Builtin)?.is_none());
    match "alpine".parse()? {
        Source::Named(Reference { registry: _, repository: _, tag, digest: None }) => assert_eq!(tag, "latest"),
        Source::Named(_) | Source::Builtin | Source::Local { path: _, tag: _ } | Source::Engine(_) => unreachable!(),
    }
    let file = std::fs::File::options().read(true).write(true).create_new(true).open(folder.join("layers"))?;
    let mut builder = image::layers::Builder::new(&file, image::layers::MAX_ENTRIES as u64);
    builder.add(&[0; 1024][..])?;
    assert_eq!(builder.text("etc/passwd")?, "");
    builder.finish([0; 16])?;
    assert!(is_missing(&store.remove("absent").unwrap_err()));
    Ok(berth.images().get(&"builtin".parse()?, &Silent)?)
}

fn is_missing(error: &image::Error) -> bool {
    use image::Error::*;
    match error {
        NotStored(_) | NotFound(_) => true,
        Name(_, _) | Ambiguous(_) | Login(_) | Unreachable(_, _) | Platform(_) | Digest(_) | Malformed(_) => false,
        Layer(_) | TooLarge(_) | TooManyEntries | InUse(_) | Cancelled | NoBusybox | Write(_) => false,
        Format { path: _, found: _ } | File { path: _, source: _ } => false,
    }
}

async fn processes(sandbox: &Sandbox) -> Outcome {
    let spec = ProcessSpec {
        argv: ["sh", "-c", "cat /greeting; echo $WHO >&2; exit 3"].map(String::from).into(),
        env: Vec::new(),
        workdir: None,
        user: Some("worker".into()),
        terminal: None,
        stdin: false,
        timeout: None,
    };
    let id: ProcessId = "job".parse()?;
    let exec = Exec { id: Some(id.clone()), spec, on_disconnect: OnDisconnect::Keep };
    let Output { status, stdout, stderr } = sandbox.spawn(exec).await?.output().await?;
    assert_eq!(status, ExitStatus { exit_code: Some(3), signal: None, timed_out: false, oom_killed: false });
    assert_eq!((&stdout[..], &stderr[..], status.code(), status.success()), (&b"hello"[..], &b"world\n"[..], 3, false));

    let view = View::Follow { from: Position::At { stdout: 3, stderr: None }, input: false };
    let mut process: Process = sandbox.attach(&id, view).await?;
    assert!(process.id() == &id && process.pid() > 1 && !process.has_terminal() && process.input_offset() == 0);
    match process.next().await? {
        ProcessEvent::Output(Stream::Stdout, data) => assert_eq!(&data[..], b"lo"),
        ProcessEvent::Output(Stream::Stderr, _) | ProcessEvent::OutputEnd(_) => {}
        ProcessEvent::Exited(_) | ProcessEvent::CaughtUp => return Err("the output is missing".into()),
    }
    let Offsets { stdout: 3.., stderr: _ } = process.offsets() else { return Err("the offsets went back".into()) };
    match view {
        View::Follow { from: Position::At { .. } | Position::Oldest | Position::Natural, input: _ } => {}
        View::Kept | View::Exit | View::Nothing => unreachable!(),
    }

    let sleeper = sandbox.spawn_detached(Exec::new(["sleep", "600"]).timeout(Duration::from_secs(600))).await?;
    sandbox.signal(&sleeper, 9).await?;
    assert_eq!(sandbox.attach(&sleeper, View::Exit).await?.wait().await?.signal, Some(9));
    let Err(taken) = sandbox.spawn(Exec::new(["true"]).id(id.clone())).await else { return Err("it ran".into()) };
    assert!(!taken.may_have_run() && describe(&taken) == "id taken");
    let Err(unknown) = sandbox.spawn(Exec { spec: as_user("nobody-here"), ..Exec::default() }).await else {
        return Err("it ran".into());
    };
    assert_eq!((describe(&unknown), Refusal::other("why").to_string().as_str()), ("refused", "why"));
    assert!(ProcessId::main().is_main() && ProcessId::internal(0).is_internal());
    assert!(Position::from(Offsets::from_fn(|_| 0)) == Position::START && Stream::BOTH.len() == 2);
    Ok(())
}

fn as_user(user: &str) -> ProcessSpec {
    ProcessSpec { argv: vec!["true".into()], user: Some(user.into()), ..ProcessSpec::default() }
}

fn describe(error: &Error) -> &'static str {
    match error {
        Error::Refused(refusal) => match refusal {
            Refusal::IdTaken(_) => "id taken",
            Refusal::Other(_) => "refused",
            Refusal::NotFound(_) | Refusal::NotExecutable(_) | Refusal::NoSuchProcess(_) | Refusal::Lost(_) => {
                "process"
            }
            Refusal::OutputGone { stream: _, oldest: _ } | Refusal::BeyondOutput { stream: _, end: _ } => "output",
            Refusal::InputBusy | Refusal::Stale(_) => "busy or stale",
        },
        Error::Invalid(_) => "invalid",
        Error::NoSuchSandbox(_) | Error::NoSuchSnapshot(_) => "missing",
        Error::NameTaken(_) => "name taken",
        Error::NotRunning { name: _, state: _, reason: _ } => "not running",
        Error::StillRunning(_) => "still running",
        Error::ChannelLost { sandbox: _, id: _, offsets: _, close: _ } => "lost",
        Error::Disconnected { sandbox: _, close: _ } => "disconnected",
        Error::Image(_) | Error::Machine(_) | Error::Copy(_) | Error::System(_) => "a part",
        Error::Format { path: _, found: _ } | Error::File { path: _, error: _ } => "a file",
        _ => "new",
    }
}

async fn streams(sandbox: &Sandbox) -> Outcome {
    let Streams { mut stdin, mut stdout, stderr: _stderr, exit } =
        sandbox.spawn(Exec::new(["cat"]).stdin()).await?.into_streams();
    stdin.write_all(b"echo").await?;
    stdin.shutdown().await?;
    let mut echo = String::new();
    stdout.read_to_string(&mut echo).await?;
    assert!(echo == "echo" && exit.await??.success());

    let mut exec = Exec { on_disconnect: OnDisconnect::Kill, ..Exec::new(["cat"]).stdin() };
    exec.spec.terminal = Some(WindowSize { rows: 24, columns: 80 });
    let process = sandbox.spawn(exec).await?;
    let (_input, remote): (Input, Remote) = (process.input(), process.remote());
    remote.resize(WindowSize { rows: 50, columns: 100 });
    remote.close_output(Stream::Stdout);
    process.wait().await?;
    remote.detach();
    Ok(())
}

async fn connections(sandbox: &Sandbox, folder: &Path) -> Outcome {
    sandbox.copy_out(Path::new("/greeting"), &folder.join("copy"), |_| {}).await?;
    sandbox.copy_in(&folder.join("copy"), Path::new("/again"), |_| {}).await?;
    assert_eq!(sandbox.spawn(Exec::new(["cat", "/again"])).await?.output().await?.stdout, b"hello");
    let mut banner = [0; 4];
    sandbox.connect_ssh().await?.read_exact(&mut banner).await?;
    assert_eq!(&banner, b"SSH-");
    assert!(sandbox.connect(9).await.is_err());
    Ok(())
}

async fn listings(berth: &Berth, sandbox: &Sandbox) -> Outcome {
    assert!(berth.names() == [sandbox.name().clone()] && berth.list().await.len() == 1);
    let SandboxInfo {
        name: _,
        state,
        reason: _,
        generation,
        engine: _,
        image,
        keeper_pid: _,
        vmm_pid: _,
        created_at: _,
        command: _,
        cpus: _,
        memory_bytes: _,
        disk_bytes: _,
        ports: _,
        volumes: _,
        network: _,
        labels,
        ..
    } = sandbox.info().await?;
    assert!(generation == sandbox.generation() && image == "builtin" && labels["made"] == "here");
    match state {
        State::Running | State::Unresponsive => assert!(!state.has_ended()),
        State::Starting | State::Paused | State::Stopping | State::Stopped | State::Crashed => unreachable!(),
    }
    let Stats {
        guest: _,
        machine: _,
        open_channels: _,
        running_processes,
        host_disk_bytes,
        boot_millis: _,
        from_template: _,
        ..
    } = sandbox.stats().await?;
    assert!(running_processes == 0 && host_disk_bytes > 0 && !sandbox.console().await?.is_empty());
    assert!(sandbox.processes().await?.iter().all(has_exited));
    assert!(sandbox.channels(true).await?.into_iter().any(is_finished_exec));
    let mut events: Events = sandbox.events(false).await?;
    let mut ended = 0;
    while let Some(Event { time: _, what }) = events.next().await? {
        match what {
            Happening::ProcessEnded(_) => ended += 1,
            Happening::Sandbox { generation: _, state: _, reason: _ } => {}
            Happening::ChannelOpened(_) | Happening::ChannelClosed(_) => {}
            _ => return Err("an event that the release does not have".into()),
        }
    }
    assert_eq!(ended, sandbox.processes().await?.len());
    Ok(())
}

fn has_exited(process: &ProcessInfo) -> bool {
    let ProcessInfo {
        id: _,
        pid: _,
        command: _,
        generation: _,
        state,
        exit_code: _,
        signal: _,
        timed_out: _,
        oom_killed: _,
        stdout_bytes: _,
        stderr_bytes: _,
        ..
    } = process;
    match state {
        ProcessState::Exited => true,
        ProcessState::Running | ProcessState::Lost => false,
    }
}

fn is_finished_exec(channel: ChannelInfo) -> bool {
    use CloseReason::*;
    let ChannelInfo {
        id: _,
        kind,
        process: _,
        target: _,
        parent: _,
        name: _,
        rule: _,
        generation: _,
        state,
        reason,
        detail: _,
        closed_by,
        bytes_in: _,
        bytes_out: _,
        opened_at: _,
        closed_at: _,
        ..
    } = channel;
    let is_exec = match kind {
        ChannelKind::Exec => true,
        ChannelKind::Ssh | ChannelKind::Forward | ChannelKind::Egress | ChannelKind::Copy => false,
    };
    let is_closed = match (state, closed_by) {
        (ChannelState::Closed, Some(Side::Client | Side::Guest | Side::Host)) => true,
        (ChannelState::Opening | ChannelState::Open | ChannelState::HalfClosed, _) | (_, None) => false,
    };
    match reason {
        Some(Finished | Exited) => is_exec && is_closed,
        Some(Detached | Disconnected | Reset | Refused | Denied | Limit | ProtocolError | Unanswered) | None => false,
        Some(SandboxStopped | SandboxCrashed | SandboxRestored) => false,
    }
}

async fn snapshots(berth: &Berth, sandbox: &Sandbox) -> Outcome {
    let [saved, copy, twin]: [Name; 3] = ["saved".parse()?, "copy".parse()?, "twin".parse()?];
    if sandbox.info().await?.engine == Some(Engine::Emulated) {
        assert!(berth.snapshot(sandbox, &saved).await.is_err());
        return Ok(());
    }
    berth.snapshot(sandbox, &saved).await?;
    let SnapshotInfo { name, sandbox: of, image: _, created_at: _, size_bytes: _, .. } = berth.snapshots()?.remove(0);
    assert!(name == saved && &of == sandbox.name());
    let mut copies = berth.fork(sandbox, &[twin]).await?;
    copies.push(berth.restore(&saved, &copy).await?);
    for copy in copies {
        assert!(copy.spawn(Exec::new(["test", "-f", "/again"])).await?.wait().await?.success());
        berth.remove(copy.name(), true).await?;
    }
    Ok(berth.remove_snapshot(&saved)?)
}

async fn lifecycle(berth: &Berth, sandbox: Sandbox, image: &Image) -> Outcome {
    let name = sandbox.name();
    let Port { host, guest } = "0:7".parse()?;
    let forward: Forward = sandbox.forward(Port { host, guest }).await?;
    assert_ne!(forward.address.port(), 0);
    sandbox.pause().await?;
    sandbox.resume().await?;
    berth.open(name)?.ready().await?;
    assert_eq!(describe(&berth.remove(name, false).await.unwrap_err()), "still running");
    sandbox.stop(GRACE).await?;
    sandbox.ended().await?;
    let Close { reason, by, detail } = forward.closed().await;
    assert_eq!(Close::new(reason, by).because(&detail).reason, CloseReason::SandboxStopped);
    assert_eq!(Close::violation(by, detail).reason, CloseReason::ProtocolError);

    berth.reconfigure(name, every_option(berth)?).await?;
    assert_eq!(berth.start(name).await?.generation(), sandbox.generation() + 1);
    berth.stop(name, GRACE).await?;
    berth.remove(name, false).await?;
    assert_eq!(berth.open(name).err().as_ref().map(describe), Some("missing"));

    let options = Options { main: Some(as_user("root")), ..berth.options() };
    let (sandbox, main) = berth.run(image, options, OnDisconnect::Keep).await?;
    assert!(main.wait().await?.success());
    sandbox.ended().await?;
    berth.remove(sandbox.name(), false).await?;
    berth.prune(false).await?;
    Ok(())
}
