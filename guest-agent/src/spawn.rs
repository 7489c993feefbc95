//! Starts a program without copying the agent and without waiting for it.
//!
//! The child shares the agent's memory until it calls `execve`, as after `vfork`, but the agent runs on, so a
//! slow disk or a frozen cgroup holds up nobody else. So the child makes raw system calls only: it must not
//! allocate, and must not touch `errno`, which is the agent's.

use std::arch::asm;
use std::ffi::{CString, c_char, c_long};
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use berth_runtime::fd::Fd;
use berth_runtime::pidfd::Pidfd;
use libc::*;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sched::CloneFlags;
use tokio::io::AsyncReadExt;

use crate::confinement::{Confinement, Run};

const STACK: usize = 16 << 10;
const CLEAR_SIGHAND: u64 = 1 << 32;
const INTO_CGROUP: u64 = 1 << 33;

pub struct Program {
    /// Tried in turn, as along `PATH`.
    pub candidates: Vec<CString>,
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    pub workdir: CString,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub stdio: [OwnedFd; 3],
    pub terminal: bool,
    pub limits: Vec<Limit>,
    pub namespaces: Namespaces,
    /// `/proc/1/fd` is to show its descriptors.
    pub covers_init: bool,
    pub confinement: Option<Arc<Confinement>>,
}

/// Those of process ids, mounts and cgroups.
#[derive(Debug, Clone)]
pub enum Namespaces {
    Agents,
    New,
    Of(Arc<Pidfd>),
}

#[derive(Debug, Clone, Copy)]
pub struct Limit {
    pub resource: u32,
    pub soft_and_hard: [u64; 2],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Prepare,
    Workdir,
    Execute,
}

/// All that the child reads.
struct Plan {
    program: Program,
    argv: Vec<usize>,
    env: Vec<usize>,
    report: i32,
    stack: Vec<u128>,
}

/// A child that may not have reached `execve` yet. Dropping it leaks its plan, which the child may still read.
pub struct Starting {
    pub pid: i32,
    plan: ManuallyDrop<Box<Plan>>,
    report: Fd,
}

pub fn start(program: Program, cgroup: BorrowedFd<'_>) -> io::Result<Starting> {
    let Namespaces::Of(init) = &program.namespaces else { return clone(program, cgroup) };
    // A process stays among the process ids that it is born in, so those are chosen by its parent.
    let own = Pidfd::open(std::process::id() as i32)?;
    nix::sched::setns(init.as_fd(), CloneFlags::CLONE_NEWPID)?;
    let started = clone(program, cgroup);
    // Until then, it can start no thread.
    nix::sched::setns(own, CloneFlags::CLONE_NEWPID).expect("the agent can return to its own process ids");
    started
}

fn clone(program: Program, cgroup: BorrowedFd<'_>) -> io::Result<Starting> {
    let new_ids = if matches!(program.namespaces, Namespaces::New) { CLONE_NEWPID as u64 } else { 0 };
    let (report, far_end) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
    let report = Fd::from_nonblocking(report)?;
    let pointers = |strings: &[CString]| strings.iter().map(|string| string.as_ptr() as usize).chain([0]).collect();
    let (argv, env) = (pointers(&program.argv), pointers(&program.env));
    let plan =
        Box::new(Plan { program, argv, env, report: far_end.as_raw_fd(), stack: Vec::with_capacity(STACK / 16) });
    // `struct clone_args`: flags, pidfd, child_tid, parent_tid, exit_signal, stack, stack_size, tls, set_tid and its size, cgroup.
    let flags = CLONE_VM as u64 | CLEAR_SIGHAND | INTO_CGROUP | new_ids;
    let arguments =
        [flags, 0, 0, 0, SIGCHLD as u64, plan.stack.as_ptr() as u64, STACK as u64, 0, 0, 0, cgroup.as_raw_fd() as u64];
    let result: c_long;
    // SAFETY: the child leaves this block only through `child`, on a stack of its own, and `child` never returns.
    // It reads nothing but `plan`, which `Starting` keeps until the child has a memory of its own or is dead.
    unsafe {
        asm!(
            "syscall", "test rax, rax", "jnz 2f", "mov rdi, r12", "call {child}", "2:",
            child = sym child,
            inlateout("rax") SYS_clone3 => result, in("rdi") arguments.as_ptr(), in("rsi") size_of_val(&arguments),
            in("r12") &raw const *plan, out("rcx") _, out("r11") _,
        );
    }
    if result < 0 {
        return Err(io::Error::from_raw_os_error(-result as i32));
    }
    Ok(Starting { pid: result as i32, plan: ManuallyDrop::new(plan), report })
}

impl Starting {
    pub async fn executed(mut self) -> Result<(), (Step, Errno)> {
        // The pipe ends when the child executes or exits; either way it is done with the plan.
        let mut report = Vec::new();
        self.report.read_to_end(&mut report).await.map_err(|_| (Step::Prepare, Errno::EIO))?;
        drop(ManuallyDrop::into_inner(self.plan));
        let [step, errno] = report[..] else { return Ok(()) };
        let step = [Step::Workdir, Step::Execute].into_iter().find(|known| *known as u8 == step);
        Err((step.unwrap_or(Step::Prepare), Errno::from_raw(errno.into())))
    }
}

/// # Safety
///
/// The arguments must be valid for that system call. Any fifth is zero.
unsafe fn call(number: c_long, [a, b, c, d]: [usize; 4]) -> Result<(), i32> {
    let result: c_long;
    // SAFETY: the caller vouches for the arguments, and every register that the kernel changes is named.
    unsafe {
        asm!("syscall", inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") 0_usize, out("rcx") _, out("r11") _, options(nostack));
    }
    if result < 0 { Err(-result as i32) } else { Ok(()) }
}

extern "C" fn child(plan: &Plan) -> ! {
    let Err((step, errno)) = become_program(plan);
    let report = [step as u8, errno as u8];
    loop {
        // SAFETY: `report` is two readable bytes, and exiting takes no pointer.
        let _ = unsafe {
            call(SYS_write, [plan.report as usize, report.as_ptr() as usize, 2, 0]).and(call(SYS_exit, [127, 0, 0, 0]))
        };
    }
}

fn enter(namespaces: &Namespaces) -> Result<(), i32> {
    const KINDS: usize = (CLONE_NEWNS | CLONE_NEWCGROUP) as usize;
    // SAFETY: each pointer below is null or leads to a constant string, as the call expects.
    let run = |number, arguments| unsafe { call(number, arguments) };
    match namespaces {
        Namespaces::Agents => return Ok(()),
        Namespaces::Of(init) => return run(SYS_setns, [init.as_fd().as_raw_fd() as usize, KINDS, 0, 0]),
        Namespaces::New => run(SYS_unshare, [KINDS, 0, 0, 0])?,
    }
    let [proc, sys, cgroups, proc_kind, cgroup_kind] =
        [c"/proc", c"/sys", c"/sys/fs/cgroup", c"proc", c"cgroup2"].map(|text| text.as_ptr() as usize);
    for agents_own in [proc, sys] {
        run(SYS_mount, [0, agents_own, 0, (MS_PRIVATE | MS_REC) as usize])?;
    }
    // The cgroups are mounted twice: `work`, over their root.
    for _ in 0..2 {
        run(SYS_umount2, [cgroups, MNT_DETACH as usize, 0, 0])?;
    }
    let flags = (MS_NOSUID | MS_NODEV | MS_NOEXEC) as usize;
    run(SYS_mount, [proc_kind, proc, proc_kind, flags])?;
    run(SYS_mount, [cgroup_kind, cgroups, cgroup_kind, flags])
}

fn become_program(plan: &Plan) -> Result<std::convert::Infallible, (Step, i32)> {
    let program = &plan.program;
    // SAFETY: each pointer below leads to a value on this stack or in `plan`, of the type that the call expects.
    let run = |step, number, arguments| unsafe { call(number, arguments) }.map_err(|errno| (step, errno));
    let prepare = |number, arguments| run(Step::Prepare, number, arguments);
    let (zeros, open_files) = ([0_u64; 4], [65536_u64, 1 << 20]);
    enter(&program.namespaces).map_err(|errno| (Step::Prepare, errno))?;
    let confine = |stage: fn(&Confinement, Run<'_>) -> Result<(), i32>| {
        let Some(confinement) = &program.confinement else { return Ok(()) };
        let run = |number, arguments| prepare(number, arguments).map_err(|(_, errno)| errno);
        stage(confinement, &run).map_err(|errno| (Step::Prepare, errno))
    };
    if matches!(program.namespaces, Namespaces::New) {
        confine(Confinement::cover_paths)?;
    }
    if program.covers_init {
        let [own, inits] = [c"/proc/self/fd", c"/proc/1/fd"].map(|path| path.as_ptr() as usize);
        prepare(SYS_mount, [own, inits, 0, MS_BIND as usize])?;
    }
    prepare(SYS_setsid, [0; 4])?;
    for (target, source) in program.stdio.iter().enumerate() {
        prepare(SYS_dup2, [source.as_raw_fd() as usize, target, 0, 0])?;
    }
    if program.terminal {
        prepare(SYS_ioctl, [0, TIOCSCTTY as usize, 0, 0])?;
    }
    // Rust ignores SIGPIPE, and the agent blocks SIGCHLD; both would be inherited.
    prepare(SYS_rt_sigaction, [SIGPIPE as usize, zeros.as_ptr() as usize, 0, 8])?;
    prepare(SYS_rt_sigprocmask, [SIG_SETMASK as usize, zeros.as_ptr() as usize, 0, 8])?;
    prepare(SYS_setrlimit, [RLIMIT_NOFILE as usize, open_files.as_ptr() as usize, 0, 0])?;
    for limit in &program.limits {
        prepare(SYS_setrlimit, [limit.resource as usize, limit.soft_and_hard.as_ptr() as usize, 0, 0])?;
    }
    confine(Confinement::before_change_of_user)?;
    prepare(SYS_setgroups, [program.groups.len(), program.groups.as_ptr() as usize, 0, 0])?;
    prepare(SYS_setgid, [program.gid as usize, 0, 0, 0])?;
    run(Step::Workdir, SYS_chdir, [program.workdir.as_ptr() as usize, 0, 0, 0])?;
    prepare(SYS_setuid, [program.uid as usize, 0, 0, 0])?;
    confine(Confinement::after_change_of_user)?;
    let mut failure = (Step::Execute, ENOENT);
    for path in &program.candidates {
        let path: *const c_char = path.as_ptr();
        match run(
            Step::Execute,
            SYS_execve,
            [path as usize, plan.argv.as_ptr() as usize, plan.env.as_ptr() as usize, 0],
        ) {
            Err((_, ENOENT | ENOTDIR)) | Ok(()) => {}
            Err(denied @ (_, EACCES)) => failure = denied,
            Err(other) => return Err(other),
        }
    }
    Err(failure)
}
