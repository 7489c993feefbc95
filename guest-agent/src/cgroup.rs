//! A cgroup for each process, to kill its whole tree and to tell out-of-memory from SIGKILL.
//!
//! All lie under `work`, whose memory limit leaves the agent its share. Making one is slow, so they are reused.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use berth_protocol::budget_for;
use nix::mount::{MsFlags, mount};
use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tracing::warn;

use crate::files::{path_of, unless_absent};
use crate::root::{Memory, figure};

/// `work` is mounted over the root cgroup, so that programs find their limits where a container has them.
pub const WORK: &str = "/sys/fs/cgroup";
const MAX_TASKS: &str = "30000";
const CONTROLLERS: &str = "+cpu +memory +pids";
const SPARE: usize = 8;
/// Files in memory outlive the process that is killed for them. The limit then gives way by enough for a process that
/// removes them, a few times over.
const HEADROOM: u64 = 4 << 20;
const MAX_EXTRA_MEMORY: u64 = 4 * HEADROOM;

#[derive(Debug)]
pub struct Cgroup {
    path: String,
    pub folder: File,
    /// Kept open, because both are read after every process.
    events: File,
    memory_events: File,
    /// It was killed, or lies outside `work`.
    single_use: AtomicBool,
    reported_kills: AtomicU64,
}

impl Cgroup {
    fn create(path: String, max_tasks: u64) -> io::Result<Self> {
        fs::create_dir(&path)?;
        fs::write(format!("{path}/pids.max"), max_tasks.to_string())?;
        let open = |name| File::open(format!("{path}/{name}"));
        let (folder, events, memory_events) = (open(".")?, open("cgroup.events")?, open("memory.events")?);
        Ok(Self { folder, events, memory_events, path, single_use: false.into(), reported_kills: 0.into() })
    }

    /// The last part of its path.
    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// In its cgroup namespace a process sees only this cgroup, and runtimes size themselves by what they find there.
    pub fn show_limits(&self) -> io::Result<()> {
        self.single_use.store(true, Ordering::Relaxed);
        let copy = |file| fs::write(format!("{}/{file}", self.path), fs::read(format!("{WORK}/{file}"))?);
        copy("memory.max").and_then(|()| copy("cpu.max"))
    }

    pub fn kill(&self) {
        self.single_use.store(true, Ordering::Relaxed);
        kill_tree(&self.path);
    }

    pub fn is_populated(&self) -> bool {
        read_again(&self.events, "populated") == Some(1)
    }

    pub async fn emptied(&self) -> io::Result<()> {
        Table::watch(&format!("{}/cgroup.events", self.path))?.until("populated", |value| value == 0).await.map(drop)
    }

    fn kills(&self) -> u64 {
        read_again(&self.memory_events, "oom_kill").unwrap_or(0)
    }

    pub fn met_oom(&self) -> bool {
        self.kills() > 0
    }

    /// The kills for memory since this was last asked.
    pub fn take_kills(&self) -> u64 {
        let kills = self.kills();
        kills.saturating_sub(self.reported_kills.swap(kills, Ordering::Relaxed))
    }
}

/// One of a cgroup's files of figures, whose changes the kernel announces.
pub struct Table(AsyncFd<File>);

impl Table {
    fn watch(path: &str) -> io::Result<Self> {
        let file = File::open(path)?;
        // SAFETY: a `File` has one descriptor for as long as it lives.
        Ok(Self(unsafe { AsyncFd::register_with_interest(file, Interest::PRIORITY) }?))
    }

    /// It has `oom_kill` for all processes together.
    pub fn of_memory_events() -> io::Result<Self> {
        Self::watch(&format!("{WORK}/memory.events"))
    }

    /// Returns the figure once it is as wanted.
    pub async fn until(&self, key: &str, wanted: impl Fn(u64) -> bool) -> io::Result<u64> {
        loop {
            let value = read_again(self.0.get_ref(), key).ok_or(io::ErrorKind::NotFound)?;
            if wanted(value) {
                return Ok(value);
            }
            self.0.ready(Interest::PRIORITY).await?.clear_ready();
        }
    }
}

/// `None` if a workload has removed the cgroup.
fn read_again(file: &File, key: &str) -> Option<u64> {
    let mut table = [0; 512];
    let len = file.read_at(&mut table, 0).ok()?;
    figure(str::from_utf8(&table[..len]).ok()?, key)
}

fn read(file: &str, key: &str) -> io::Result<u64> {
    figure(&fs::read_to_string(format!("{WORK}/{file}"))?, key).ok_or(io::ErrorKind::InvalidData.into())
}

/// What the processes have that the kernel cannot take back.
fn pinned_memory() -> io::Result<u64> {
    Ok(read("memory.stat", "anon")? + read("memory.stat", "shmem")? + read("memory.stat", "kernel")?)
}

#[derive(Debug, Default)]
struct Pool {
    made: u64,
    spare: Vec<Cgroup>,
    /// Those that still held something when their process ended.
    lingering: VecDeque<String>,
    memory_limit: u64,
    limit_is_raised: bool,
}

#[derive(Debug)]
pub struct Cgroups {
    /// The cgroup above `work`.
    root: File,
    max_tasks: u64,
    pool: Mutex<Pool>,
}

impl Cgroups {
    pub fn new(memory: Memory) -> io::Result<Self> {
        fs::write("/sys/fs/cgroup/cgroup.subtree_control", CONTROLLERS)?;
        let root = File::open("/sys/fs/cgroup")?;
        fs::create_dir("/sys/fs/cgroup/work")?;
        mount(Some("/sys/fs/cgroup/work"), WORK, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
        fs::write(format!("{WORK}/pids.max"), MAX_TASKS)?;
        fs::write(format!("{WORK}/cgroup.subtree_control"), CONTROLLERS)?;
        let limit = memory.available.saturating_sub(budget_for(memory.total) + (8 << 20)).max(memory.available / 2);
        fs::write(format!("{WORK}/memory.max"), limit.to_string())?;
        let pool = Mutex::new(Pool { memory_limit: limit, ..Pool::default() });
        // Few enough that a fork bomb meets this limit before the one on memory.
        let cgroups = Self { root, max_tasks: memory.total >> 19, pool };
        cgroups.release(cgroups.take()?);
        Ok(cgroups)
    }

    /// It only lowers the limit.
    pub fn limit_memory(&self, bytes: u64) -> io::Result<()> {
        let mut pool = self.pool.lock();
        pool.memory_limit = pool.memory_limit.min(bytes);
        fs::write(format!("{WORK}/memory.max"), pool.memory_limit.to_string())
    }

    pub fn take(&self) -> io::Result<Cgroup> {
        let mut pool = self.pool.lock();
        while let Some(cgroup) = pool.spare.pop() {
            if read_again(&cgroup.events, "populated").is_some() {
                return Ok(cgroup);
            }
        }
        pool.made += 1;
        Cgroup::create(format!("{WORK}/{}", pool.made), self.max_tasks)
    }

    /// One beside `work`, which runs on while that is frozen.
    pub fn take_outside(&self) -> io::Result<Cgroup> {
        let mut pool = self.pool.lock();
        pool.made += 1;
        let path = format!("{}/{}", path_of(self.root.as_raw_fd()).display(), pool.made);
        Ok(Cgroup { single_use: true.into(), ..Cgroup::create(path, self.max_tasks)? })
    }

    /// Fits the limit on memory to what the process has left. Tells whether it met that limit.
    pub fn after_process(&self, cgroup: &Cgroup) -> bool {
        let mut pool = self.pool.lock();
        let met_oom = cgroup.met_oom();
        if met_oom || pool.limit_is_raised {
            match fit_memory_limit(pool.memory_limit) {
                Ok(raised) => pool.limit_is_raised = raised,
                Err(error) => warn!(%error, "cannot adjust the limit on memory"),
            }
        }
        met_oom
    }

    pub fn release(&self, cgroup: Cgroup) {
        let met_oom = self.after_process(&cgroup);
        let mut pool = self.pool.lock();
        // Some kernels kill whatever is cloned into a cgroup that was once killed.
        let fresh = !cgroup.single_use.load(Ordering::Relaxed) && !met_oom;
        if fresh && pool.spare.len() < SPARE && read_again(&cgroup.events, "populated") == Some(0) {
            pool.spare.push(cgroup);
        } else {
            pool.lingering.push_back(cgroup.path);
        }
        for _ in 0..pool.lingering.len().min(3) {
            let busy = pool.lingering.pop_front().filter(|path| unless_absent(fs::remove_dir(path)).is_err());
            pool.lingering.extend(busy);
        }
    }
}

/// Tells whether the limit is now above the `usual` one.
fn fit_memory_limit(usual: u64) -> io::Result<bool> {
    let limit = (pinned_memory()? + HEADROOM).clamp(usual, usual + MAX_EXTRA_MEMORY);
    fs::write(format!("{WORK}/memory.max"), limit.to_string())?;
    Ok(limit > usual)
}

/// If that cannot be told, a stop takes its whole grace.
pub fn any_alive() -> bool {
    !matches!(read("cgroup.events", "populated"), Ok(0))
}

pub fn kill_all() {
    kill_tree(WORK);
}

fn kill_tree(path: &str) {
    if let Err(error) = fs::write(format!("{path}/cgroup.kill"), "1") {
        warn!(path, %error, "cannot kill the processes of a cgroup");
    }
}

pub fn freeze_all(frozen: bool) -> io::Result<()> {
    fs::write(format!("{WORK}/cgroup.freeze"), if frozen { "1" } else { "0" })
}

pub fn cpu_micros() -> io::Result<u64> {
    read("cpu.stat", "usage_usec")
}

pub async fn all_frozen() -> io::Result<()> {
    Table::watch(&format!("{WORK}/cgroup.events"))?.until("frozen", |value| value == 1).await.map(drop)
}

pub fn limit_cpu(thousandths: u32) -> io::Result<()> {
    const PERIOD_MICROS: u32 = 100_000;
    fs::write(format!("{WORK}/cpu.max"), format!("{} {PERIOD_MICROS}", thousandths * (PERIOD_MICROS / 1000)))
}
