//! A private `BERTH_HOME`, and ways to run berth in it.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use berth::{Berth, EngineChoice, Network, Sandbox, Settings};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

/// A number from the environment.
pub fn setting(variable: &str) -> Option<usize> {
    std::env::var(variable).ok().map(|number| number.parse().expect(variable))
}

pub fn is_soak() -> bool {
    setting("BERTH_SOAK").is_some()
}

/// A count for the short or the long form of a test. `BERTH_SOAK=N` goes one Nth of the way to the long one.
pub fn scale(short: usize, long: usize) -> usize {
    match setting("BERTH_SOAK") {
        Some(divisor) => (short * (divisor - 1) + long) / divisor,
        None => short,
    }
}

pub fn engine() -> String {
    std::env::var("BERTH_ENGINE").unwrap_or("emulated".into())
}

pub fn program() -> PathBuf {
    std::env::var_os("BERTH_PROGRAM").map_or(env!("CARGO_BIN_EXE_berth").into(), Into::into)
}

pub fn kernel() -> PathBuf {
    berth::kernel::find(&Settings::load().unwrap(), None).unwrap()
}

pub fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

pub fn seq(last: usize) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

/// Waits for something that happens by itself, and that no call reports.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(90), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(30));
    }
}

pub fn signal(pid: impl TryInto<i32>, signal: Signal) {
    let _ = kill(Pid::from_raw(pid.try_into().ok().unwrap()), signal);
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

pub fn in_parallel(threads: usize, jobs: usize, job: impl Fn(usize) + Sync) {
    let job = &job;
    std::thread::scope(|scope| {
        (0..threads).for_each(|first| _ = scope.spawn(move || (first..jobs).step_by(threads).for_each(job)))
    });
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub bytes: Vec<u8>,
    pub err: String,
}

impl Ran {
    pub fn out(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into()
    }

    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}{}", self.err, self.out());
        self.out()
    }

    /// berth failed with one line that has all of `words`.
    #[track_caller]
    pub fn refused(self, words: &[&str]) {
        assert_eq!((self.code, self.err.lines().count()), (125, 1), "{}", self.err);
        assert!(words.iter().all(|word| self.err.contains(word)), "{words:?} not in: {}", self.err);
    }
}

pub trait Run {
    fn feed(&mut self, input: &[u8]) -> Ran;
    fn start(&mut self) -> Running;
    fn run(&mut self) -> Ran {
        self.feed(b"")
    }
}

impl Run for Command {
    fn start(&mut self) -> Running {
        Running(self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    fn feed(&mut self, input: &[u8]) -> Ran {
        let mut running = self.start();
        let mut stdin = running.0.stdin.take().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input));
            running.finish()
        })
    }
}

/// A child that is killed when it is dropped.
pub struct Running(pub Child);

impl Running {
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        BufReader::with_capacity(1, self.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        line.trim_end().into()
    }

    pub fn send(&mut self, text: &str) {
        self.0.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    pub fn signal(&self, which: Signal) {
        signal(self.0.id(), which);
    }

    pub fn finish(mut self) -> Ran {
        let (mut bytes, mut err, mut stderr) = (Vec::new(), Vec::new(), self.0.stderr.take().unwrap());
        std::thread::scope(|scope| {
            scope.spawn(|| stderr.read_to_end(&mut err));
            self.0.stdout.take().map(|mut stdout| stdout.read_to_end(&mut bytes));
        });
        Ran { code: self.0.wait().unwrap().code().unwrap_or(-1), bytes, err: String::from_utf8_lossy(&err).into() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and(self.0.wait());
    }
}

pub struct Home {
    folder: tempfile::TempDir,
    kernel: PathBuf,
    _watchdog: mpsc::Sender<()>,
}

/// The live processes that a test has started: each has its folder in its environment, arguments or open files.
fn processes_of(folder: &Path) -> Vec<i32> {
    let marker = format!("{}/", folder.display());
    let is_ours = |pid: &i32| {
        let mentions = |file| {
            fs::read(format!("/proc/{pid}/{file}")).is_ok_and(|text| String::from_utf8_lossy(&text).contains(&marker))
        };
        let mut files = fs::read_dir(format!("/proc/{pid}/fd"))
            .into_iter()
            .flatten()
            .flatten()
            .flat_map(|fd| fs::read_link(fd.path()));
        *pid as u32 != std::process::id()
            && (mentions("environ")
                || mentions("cmdline")
                || files.any(|file| file.starts_with(folder) && file.ends_with("disk")))
    };
    fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(is_ours)
        .collect()
}

impl Home {
    pub fn new() -> Self {
        let (folder, (_watchdog, finished)) = (tempfile::tempdir().unwrap(), mpsc::channel());
        let path = folder.path().to_owned();
        // A hang becomes a failure.
        std::thread::spawn(move || {
            let mut patience = Duration::from_secs(if is_soak() { 20_000 } else { 900 });
            while finished.recv_timeout(patience) == Err(mpsc::RecvTimeoutError::Timeout) {
                processes_of(&path).into_iter().for_each(|pid| signal(pid, Signal::SIGKILL));
                patience = Duration::from_secs(1);
            }
        });
        Self { folder, kernel: kernel(), _watchdog }
    }

    /// With a running sandbox `s`.
    pub fn with_sandbox(options: &str) -> Self {
        let home = Self::new();
        home.ok(&format!("create --name s {options} builtin"));
        home
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        fs::create_dir_all(self.path(name).parent().unwrap())
            .and_then(|()| fs::write(self.path(name), contents))
            .unwrap();
        self.path(name)
    }

    /// Any program, in this home's folder and with nothing of the user's.
    pub fn tool(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        let path =
            format!("{}:{}:/usr/sbin", self::program().parent().unwrap().display(), std::env::var("PATH").unwrap());
        command.env_clear().env("PATH", path).env("HOME", self.path("")).current_dir(self.path(""));
        command.env("BERTH_HOME", self.path("home")).env("BERTH_KERNEL", &self.kernel).env("BERTH_ENGINE", engine());
        // No test may find the machine's own container engine.
        command.env("BERTH_NET", "none").env("DOCKER_HOST", format!("unix://{}", self.path("engine.sock").display()));
        // SAFETY: these are plain system calls.
        unsafe {
            command.pre_exec(|| {
                libc::umask(0o077);
                // The suite itself may run under `nohup`, or in a shell's background.
                for signal in [libc::SIGINT, libc::SIGHUP] {
                    libc::signal(signal, libc::SIG_DFL);
                }
                Ok(())
            })
        };
        command
    }

    /// `line` is split as a shell would.
    pub fn berth(&self, line: &str) -> Command {
        let mut command = self.tool(program());
        command.args(shlex::split(line).unwrap());
        command
    }

    pub fn run(&self, line: &str) -> Ran {
        self.berth(line).run()
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        self.run(line).ok()
    }

    /// A script on the host.
    pub fn shell(&self, script: &str) -> Ran {
        self.tool("bash").args(["-ec", script]).run()
    }

    /// A script in sandbox `s`.
    pub fn guest(&self, script: &str) -> Ran {
        self.berth("exec s sh -c").arg(script).run()
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&line.replacen(' ', " --json ", 1))).unwrap()
    }

    pub fn state(&self) -> String {
        self.json("inspect s")["state"].as_str().unwrap().into()
    }

    /// What a path under this home takes on the disk.
    pub fn size(&self, path: &str) -> u64 {
        self.shell(&format!("du -sB1 {path} | cut -f 1")).ok().trim().parse().unwrap()
    }

    pub fn pid(&self, part: &str) -> i64 {
        self.json("inspect s")[format!("{part}_pid")].as_i64().unwrap()
    }

    /// Waits until a listing has an entry with all of `fields`.
    #[track_caller]
    pub fn lists(&self, line: &str, fields: Value) {
        let matches = |entry: &Value| fields.as_object().unwrap().iter().all(|(key, value)| entry[key] == *value);
        eventually(&format!("`{line}` lists {fields}"), || self.json(line).as_array().unwrap().iter().any(matches));
    }

    /// Starts a server in sandbox `s`, and waits until it listens.
    pub fn serve(&self, port: u16, command: &str) {
        self.berth("exec -d s sh -c").arg(command).run().ok();
        self.guest(&format!(
            "until grep -qs ':{port:04X} 0*:0000 0A' /proc/net/tcp /proc/net/tcp6; do sleep 0.05; done"
        ))
        .ok();
    }

    pub fn forward(&self, port: u16) -> (Running, SocketAddr) {
        let mut forwarder = self.berth(&format!("forward s 0:{port}")).start();
        let address = forwarder.line().parse().unwrap();
        (forwarder, address)
    }

    pub fn library(&self) -> Berth {
        let (home, kernel, engine) =
            (self.path("home"), Some(self.kernel.clone()), engine().parse::<EngineChoice>().unwrap());
        Berth::new(Settings {
            home,
            kernel,
            engine,
            program: program(),
            net: Network::none(),
            ..Settings::load().unwrap()
        })
    }

    pub fn sandbox(&self) -> Sandbox {
        self.library().open(&"s".parse().unwrap()).unwrap()
    }

    #[track_caller]
    pub fn assert_nothing_left(&self) {
        assert_eq!(
            self.path("home/sandboxes").read_dir().into_iter().flatten().count(),
            0,
            "a sandbox's folder is left"
        );
        // A process gives up its locks a moment before it leaves the process table.
        eventually("no process is left", || processes_of(self.folder.path()).is_empty());
    }

    /// Takes all the room of a home that is cramped.
    pub fn fill_disk(&self) {
        assert_ne!(self.shell("cat /dev/zero >>home/fill").code, 0);
    }

    pub fn make_room(&self) {
        self.shell("rm home/fill").ok();
    }

    /// The keeper of sandbox `s`, and then the parts of its machine.
    pub fn host_processes(&self) -> Vec<i64> {
        let keeper = self.pid("keeper");
        let children = self.shell(&format!("grep -ls '^PPid:.{keeper}$' /proc/[0-9]*/status | cut -d / -f 3")).ok();
        [keeper].into_iter().chain(children.lines().map(|pid| pid.parse().unwrap())).collect()
    }

    pub fn file_server(&self) -> i64 {
        let is_it = |pid: &i64| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap() == "berth-files\n";
        self.host_processes().into_iter().find(is_it).unwrap()
    }

    pub fn reason(&self) -> String {
        self.json("inspect s")["reason"].as_str().unwrap_or("").into()
    }

    /// Mounts a small tmpfs, in a mount namespace of this thread's own.
    pub fn cramp(&self, name: &str, size: &str) {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).unwrap();
        self.shell(&format!(
            "mount --make-rprivate /; mkdir -p {name}; mount -t tmpfs -o size={size},mode=700 small {name}"
        ))
        .ok();
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        if std::thread::panicking()
            && let Ok(console) = fs::read(self.path("home/sandboxes/s/console.log"))
        {
            println!("the guest's console:\n{}", String::from_utf8_lossy(&console));
        }
        processes_of(self.folder.path()).into_iter().for_each(|pid| signal(pid, Signal::SIGKILL));
        for name in ["home", "home/snapshots"] {
            let _ = nix::mount::umount2(&self.path(name), nix::mount::MntFlags::MNT_DETACH);
        }
    }
}

/// Moves this thread, and all that it starts, into a network namespace with only loopback.
/// There, 93.184.216.0/24 and 2606:2800::/64 are public addresses that lead nowhere but to the test's own servers.
pub fn private_network(home: &Home) {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
    home.shell(
        "ip link set lo up; ip route add local 93.184.216.0/24 dev lo; ip -6 route add local 2606:2800::/64 dev lo",
    )
    .ok();
}

/// Lowers a process's limit on descriptors to nothing, until the result is dropped.
pub fn starve(pid: i64) -> impl Drop {
    struct Starved(i32, libc::rlimit);
    fn swap(pid: i32, new: Option<&libc::rlimit>) -> libc::rlimit {
        let mut old = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the pointers are null or lead to an `rlimit`.
        unsafe { libc::prlimit(pid, libc::RLIMIT_NOFILE, new.map_or(std::ptr::null(), std::ptr::from_ref), &mut old) };
        old
    }
    impl Drop for Starved {
        fn drop(&mut self) {
            swap(self.0, Some(&self.1));
        }
    }
    Starved(pid as i32, swap(pid as i32, Some(&libc::rlimit { rlim_cur: 0, ..swap(pid as i32, None) })))
}

/// Sends `data`, ends the write side, and returns all that comes back.
pub fn exchange(address: SocketAddr, data: &[u8]) -> std::io::Result<Vec<u8>> {
    let (stream, mut answer) = (std::net::TcpStream::connect(address)?, Vec::new());
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| (&stream).write_all(data).and(stream.shutdown(std::net::Shutdown::Write)));
        let read = (&stream).read_to_end(&mut answer);
        match writer.join().unwrap() {
            // Linux reports a reset once. If the writer has got it, the reader sees a plain end.
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => Err(error),
            _ => read,
        }
    })?;
    Ok(answer)
}
