//! Every child of the agent: how one is set up and started, and the one reaper that owns all exit statuses.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use berth_protocol::accounts::User;
use berth_protocol::{Code, ExitStatus, Refusal, WindowSize};
use berth_runtime::fd::Fd;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Uid, fchown, pipe2};
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::sync::{Notify, oneshot};
use tracing::warn;

use crate::cgroup::{Cgroup, Cgroups};
use crate::confinement::Confinement;
use crate::init::{self, Init};
use crate::root::Memory;
use crate::shares::Barrier;
use crate::spawn::{self, Limit, Namespaces, Program, Step};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What the sandbox gives each process.
#[derive(Debug, Clone, Default)]
pub struct Defaults {
    pub env: Vec<(String, String)>,
    pub workdir: Option<String>,
    pub user: String,
    pub limits: Vec<Limit>,
    /// For secrets and authorities, on top of `env`.
    pub trust_env: Vec<(String, String)>,
    /// That of a pod's container.
    pub confinement: Option<Arc<Confinement>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Main,
    Workload,
    /// The sandbox's limits on resources do not apply to it.
    Helper,
    /// A helper that also runs while all else is frozen.
    Exporter,
}

pub struct Command {
    pub program: Vec<u8>,
    pub argv: Vec<Vec<u8>>,
    /// On top of the sandbox's.
    pub env: Vec<(String, String)>,
    pub workdir: String,
    pub user: User,
    pub terminal: Option<Terminal>,
    pub stdin: bool,
    pub role: Role,
}

pub struct Child {
    pub pid: i32,
    pub stdin: Option<Fd>,
    pub stdout: Fd,
    /// A terminal has none.
    pub stderr: Option<Fd>,
    pub cgroup: Arc<Cgroup>,
    pub exit: oneshot::Receiver<ExitStatus>,
}

pub struct Terminal {
    master: Fd,
    pub slave: OwnedFd,
}

impl Terminal {
    pub fn open(size: WindowSize) -> io::Result<Self> {
        let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
        let master = nix::pty::posix_openpt(flags | OFlag::O_NONBLOCK)?;
        nix::pty::unlockpt(&master)?;
        // SAFETY: the request takes an integer, and returns a new descriptor that nothing else owns.
        let slave = unsafe {
            OwnedFd::from_raw_fd(Errno::result(libc::ioctl(master.as_raw_fd(), libc::TIOCGPTPEER, flags.bits()))?)
        };
        let master = Fd::from_nonblocking(master)?;
        resize(&master, size);
        Ok(Self { master, slave })
    }
}

pub fn resize(terminal: &impl AsFd, size: WindowSize) {
    let size = libc::winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the request reads one `winsize`.
    if let Err(error) = Errno::result(unsafe { libc::ioctl(terminal.as_fd().as_raw_fd(), libc::TIOCSWINSZ, &size) }) {
        warn!(%error, "cannot resize a terminal");
    }
}

/// Signals the group that the child `pid` leads.
pub fn signal_group(pid: i32, signal: i32) {
    signal_process(-pid, signal);
}

pub fn signal_process(pid: i32, signal: i32) {
    // SAFETY: the call takes no pointer. nix has no name for real-time signals.
    match Errno::result(unsafe { libc::kill(pid, signal) }) {
        // It has just ended, and its status is on its way.
        Ok(_) | Err(Errno::ESRCH) => {}
        Err(error) => warn!(%error, signal, "cannot signal a process"),
    }
}

/// What is in a pipe or terminal right now, which after a reaping is all that the process wrote.
pub fn drain(source: &Fd) -> Vec<u8> {
    // Stopping at the pipe's size keeps a busy background writer from holding up the exit.
    let limit = fcntl(source, FcntlArg::F_GETPIPE_SZ).map_or(128 << 10, |size| size as usize);
    let mut data = Vec::with_capacity(256);
    while data.len() < limit && source.read_now(&mut data).is_ok_and(|count| count > 0) {
        data.reserve(data.len());
    }
    data
}

/// Who wants a child's status, and where the child runs.
type Waiter = (oneshot::Sender<ExitStatus>, Arc<Cgroup>);

pub struct Children {
    pub defaults: Mutex<Defaults>,
    pub shares: Mutex<Option<Barrier>>,
    pub init: Init,
    /// Told after each round of reaping.
    pub reaped: Notify,
    cgroups: Cgroups,
    waiting: Mutex<HashMap<i32, Waiter>>,
    signals: Fd,
    /// Kept open, because a workload may remove /dev/null.
    null: File,
    stopping: AtomicBool,
}

impl Children {
    pub fn new(memory: Memory) -> io::Result<Self> {
        setrlimit(Resource::RLIMIT_NOFILE, 1 << 20, 1 << 20)?;
        setrlimit(Resource::RLIMIT_NPROC, RLIM_INFINITY, RLIM_INFINITY)?;
        // Each process's cgroup has a limit, and that must be the one that a fork bomb meets.
        std::fs::write("/proc/sys/kernel/threads-max", "32768")?;
        let mask = SigSet::from(Signal::SIGCHLD);
        mask.thread_block()?;
        let signals =
            Fd::from_nonblocking(SignalFd::with_flags(&mask, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?)?;
        Ok(Self {
            defaults: Mutex::default(),
            shares: Mutex::default(),
            init: Init::default(),
            reaped: Notify::new(),
            cgroups: Cgroups::new(memory)?,
            waiting: Mutex::default(),
            signals,
            null: File::open("/dev/null")?,
            stopping: AtomicBool::new(false),
        })
    }

    /// A child that began after the others were ended could write after the flush, and still report success.
    pub fn start_no_more(&self) {
        self.stopping.store(true, Ordering::Relaxed);
    }

    pub async fn reap(&self) -> io::Error {
        let mut signals = self.signals.clone();
        loop {
            if let Err(error) = signals.read(&mut [0; 1024]).await {
                return error;
            }
            let mut status = 0;
            // SAFETY: the call writes one integer. nix cannot report a death by a real-time signal.
            while let pid @ 1.. = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG | libc::__WALL) } {
                let Some((waiter, cgroup)) = self.waiting.lock().remove(&pid) else { continue };
                let signal = libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status) as u8);
                let exit_code = libc::WIFEXITED(status).then(|| libc::WEXITSTATUS(status) as u8);
                // A shell passes its child's death on as 128 + 9.
                let oom_killed = (signal == Some(9) || exit_code == Some(137)) && cgroup.met_oom();
                let status = self.init.true_status(pid, ExitStatus { exit_code, signal, timed_out: false, oom_killed });
                // An SSH client that has left wants no status.
                let _ = waiter.send(status);
                self.release(cgroup);
            }
            self.reaped.notify_waiters();
        }
    }

    pub fn limit_memory(&self, bytes: u64) -> io::Result<()> {
        self.cgroups.limit_memory(bytes)
    }

    /// For a cgroup whose process has ended, and which is not released yet.
    pub fn fit_memory_limit(&self, cgroup: &Cgroup) {
        self.cgroups.after_process(cgroup);
    }

    /// Gives up one hold on a cgroup. The last returns it to the pool.
    pub fn release(&self, cgroup: Arc<Cgroup>) {
        if let Some(cgroup) = Arc::into_inner(cgroup) {
            self.cgroups.release(cgroup);
        }
    }

    /// The caller must `release` the child's cgroup.
    pub async fn start(&self, command: Command) -> Result<Child, Refusal> {
        let namespaces = match command.role {
            Role::Main => self.init.for_main(),
            Role::Workload => self.init.for_others().await?,
            Role::Helper | Role::Exporter => Namespaces::Agents,
        };
        if !matches!(namespaces, Namespaces::New) {
            return self.start_in(command, namespaces).await;
        }
        let started = self.start_in(command, namespaces).await;
        self.init.main_started(started.as_ref().ok().map(|main| main.pid));
        started
    }

    async fn start_in(&self, command: Command, namespaces: Namespaces) -> Result<Child, Refusal> {
        // Whoever has just changed a shared file on the host expects a new process to see that.
        let shares = self.shares.lock().clone();
        if let Some(barrier) = shares {
            barrier.catch_up().await;
        }
        if self.stopping.load(Ordering::Relaxed) {
            return Err(Refusal::new(Code::Stopping, "the sandbox is stopping; start it, and try again"));
        }
        let name = String::from_utf8_lossy(&command.program).into_owned();
        let workdir = command.workdir.clone();
        let (child, starting) = self
            .begin(command, namespaces)
            .map_err(|error| Refusal::new(Code::GuestFailed, format!("cannot start {name}: {error}")))?;
        let Err((step, errno)) = starting.executed().await else { return Ok(child) };
        self.release(child.cgroup);
        Err(match (step, errno) {
            (Step::Execute, Errno::ENOENT) => Refusal::NotFound(name),
            (Step::Execute, _) => Refusal::NotExecutable(format!("{name}: cannot be executed: {}", errno.desc())),
            (Step::Workdir, _) => Refusal::new(
                Code::NoSuchWorkdir,
                format!("cannot enter {workdir}: {}; name another folder with --workdir", errno.desc()),
            ),
            (Step::Prepare, _) => Refusal::new(Code::GuestFailed, format!("cannot start {name}: {}", errno.desc())),
        })
    }

    fn begin(&self, command: Command, namespaces: Namespaces) -> io::Result<(Child, spawn::Starting)> {
        let Command { program, argv, env, workdir, user, terminal, stdin, role } = command;
        let is_terminal = terminal.is_some();
        let mut all = self.environment(&user, is_terminal, env);
        if matches!(namespaces, Namespaces::New) {
            // This tells systemd to leave the machine's devices, disks and power alone.
            all.entry("container".into()).or_insert("berth".into());
        }
        let candidates = candidates(program, &all["PATH"]);
        let Streams { stdio, stdin, stdout, stderr } = match terminal {
            Some(terminal) => Streams::of_terminal(terminal)?,
            None => Streams::pipes(stdin, &self.null)?,
        };
        // So that the user can open /dev/stdout and the like.
        for fd in stdio.iter().skip(usize::from(stdin.is_none())).filter(|_| user.uid != 0) {
            fchown(fd, Some(Uid::from_raw(user.uid)), None)?;
        }
        // Containers' programs log through /proc/1/fd, where only root may open the agent's own.
        let is_under_agent = role == Role::Main && matches!(namespaces, Namespaces::Agents);
        let covers_init = is_under_agent && user.uid != 0;
        if is_under_agent && !covers_init {
            init::pose_as_main(&stdio[1], &stdio[2])?;
        }
        let is_limited = matches!(role, Role::Main | Role::Workload);
        let confinement = self.defaults.lock().confinement.clone().filter(|_| is_limited);
        let strings = |items: Vec<Vec<u8>>| items.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>();
        let program = Program {
            candidates: strings(candidates)?,
            argv: strings(argv)?,
            env: strings(all.iter().map(|(name, value)| format!("{name}={value}").into()).collect())?,
            workdir: CString::new(workdir)?,
            uid: user.uid,
            gid: user.gid,
            groups: confinement.as_ref().map_or(user.groups, |confinement| confinement.groups.clone()),
            stdio,
            terminal: is_terminal,
            limits: if is_limited { self.defaults.lock().limits.clone() } else { Vec::new() },
            namespaces,
            covers_init,
            confinement,
        };
        let cgroup = if role == Role::Exporter { self.cgroups.take_outside() } else { self.cgroups.take() }?;
        if role == Role::Main && program.confinement.is_some() {
            cgroup.show_limits()?;
        }
        let starting = match spawn::start(program, cgroup.folder.as_fd()) {
            Ok(starting) => starting,
            Err(error) => {
                self.cgroups.release(cgroup);
                return Err(error);
            }
        };
        let cgroup = Arc::new(cgroup);
        let (waiter, exit) = oneshot::channel();
        self.waiting.lock().insert(starting.pid, (waiter, cgroup.clone()));
        Ok((Child { pid: starting.pid, stdin, stdout, stderr, cgroup, exit }, starting))
    }

    fn environment(&self, user: &User, terminal: bool, own: Vec<(String, String)>) -> BTreeMap<String, String> {
        let mut all = BTreeMap::from([("PATH".into(), DEFAULT_PATH.into()), ("HOME".into(), user.home.clone())]);
        if terminal {
            all.insert("TERM".into(), "xterm".into());
        }
        let defaults = self.defaults.lock();
        all.extend(defaults.env.iter().chain(&defaults.trust_env).cloned());
        all.extend(own);
        all
    }
}

/// The paths at which `program` is looked for.
fn candidates(program: Vec<u8>, search_path: &str) -> Vec<Vec<u8>> {
    if program.contains(&b'/') || program.is_empty() {
        return vec![program];
    }
    let folders = search_path.split(':').map(|folder| if folder.is_empty() { "." } else { folder });
    folders.map(|folder| [folder.as_bytes(), b"/", &program].concat()).collect()
}

/// A child's three descriptors, and the agent's ends of them.
struct Streams {
    stdio: [OwnedFd; 3],
    stdin: Option<Fd>,
    stdout: Fd,
    stderr: Option<Fd>,
}

impl Streams {
    fn of_terminal(Terminal { master, slave }: Terminal) -> io::Result<Self> {
        let stdio = [slave.try_clone()?, slave.try_clone()?, slave];
        Ok(Self { stdio, stdin: Some(master.clone()), stdout: master, stderr: None })
    }

    fn pipes(with_input: bool, null: &File) -> io::Result<Self> {
        let (stdout, child_stdout) = pipe2(OFlag::O_CLOEXEC)?;
        let (stderr, child_stderr) = pipe2(OFlag::O_CLOEXEC)?;
        let (child_stdin, stdin) = if with_input {
            let (child_stdin, stdin) = pipe2(OFlag::O_CLOEXEC)?;
            (child_stdin, Some(Fd::new(stdin)?))
        } else {
            (null.try_clone()?.into(), None)
        };
        let stdio = [child_stdin, child_stdout, child_stderr];
        Ok(Self { stdio, stdin, stdout: Fd::new(stdout)?, stderr: Some(Fd::new(stderr)?) })
    }
}
