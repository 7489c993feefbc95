//! What the vmm, the file server and the helper for secrets give up before they touch anything of a guest's.
//!
//! Landlock takes the file system away, and a seccomp allow-list all system calls but a few. Both set
//! `no_new_privs`, and threads made later inherit both.

use std::collections::BTreeMap;

use berth_files::Share;
use landlock::{
    ABI, Access, AccessFs, AccessNet, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus, Scope,
};
use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};
use tracing::{debug, warn};

use crate::arch::host::{OLD_SYSTEM_CALLS, SECCOMP_ARCH};
use crate::error::{During, Error};

/// Threads, memory, and I/O on descriptors that the process has.
#[rustfmt::skip]
const COMMON: &[c_long] = &[
    SYS_read, SYS_readv, SYS_pread64, SYS_preadv, SYS_write, SYS_writev, SYS_pwrite64, SYS_pwritev, SYS_recvmsg,
    SYS_recvfrom, SYS_sendmsg, SYS_sendto, SYS_shutdown, SYS_close, SYS_fcntl, SYS_fstat, SYS_lseek, SYS_fsync,
    SYS_fstatfs, SYS_fdatasync, SYS_fallocate, SYS_ftruncate, SYS_accept4, SYS_epoll_create1, SYS_epoll_ctl,
    SYS_epoll_pwait, SYS_ppoll, SYS_eventfd2, SYS_pipe2, SYS_futex, SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise,
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_rseq, SYS_set_robust_list,
    SYS_sched_yield, SYS_sched_getaffinity, SYS_getpid, SYS_gettid, SYS_getrandom, SYS_clock_gettime,
    SYS_preadv2, SYS_restart_syscall, SYS_exit, SYS_exit_group,
];

#[rustfmt::skip]
const FILES: &[c_long] = &[
    SYS_openat, SYS_statx, SYS_getdents64, SYS_readlinkat, SYS_mkdirat, SYS_mknodat, SYS_symlinkat, SYS_linkat,
    SYS_unlinkat, SYS_renameat2, SYS_fchmod, SYS_fchmodat, SYS_fchownat, SYS_utimensat, SYS_truncate, SYS_pwritev2,
    SYS_copy_file_range, SYS_flock, SYS_syncfs, SYS_getxattr, SYS_fgetxattr, SYS_lgetxattr, SYS_listxattr,
    SYS_setxattr, SYS_removexattr, SYS_inotify_add_watch, SYS_inotify_rm_watch, SYS_sendfile,
];

#[derive(Debug, Clone, Copy)]
pub enum Profile<'a> {
    /// No file at all.
    Vmm,
    /// The shares, and nothing else.
    FileServer(&'a [Share]),
    /// No file, and no socket but those that it is handed.
    Secrets,
}

/// The version of Landlock that this host's kernel offers, if any.
pub fn landlock_version() -> Option<c_long> {
    // SAFETY: with a null pointer and this flag, the call only returns a number.
    Some(unsafe { syscall(SYS_landlock_create_ruleset, 0, 0, 1) }).filter(|version| *version > 0)
}

/// Whether this host's kernel offers seccomp filters.
pub fn has_seccomp() -> bool {
    // SAFETY: the call only returns a number.
    unsafe { prctl(PR_GET_SECCOMP) >= 0 }
}

/// Whether this host can confine a process well enough for `profile`.
pub fn check(profile: Profile<'_>) -> Result<(), Error> {
    // The server keeps a guest inside its shares by itself. What can be written deserves a second wall.
    let writes = matches!(profile, Profile::FileServer(shares) if shares.iter().any(|share| !share.read_only));
    if writes && landlock_version().is_none() {
        return Err("this kernel has no Landlock; add it to the lsm= list, or share with :ro")
            .during("share a writable folder");
    }
    Ok(())
}

/// Confines the calling thread for good.
pub fn apply(profile: Profile<'_>) -> Result<(), Error> {
    check(profile)?;
    match restrict_files(profile).during("apply Landlock")? {
        RulesetStatus::NotEnforced => {
            warn!(?profile, "this kernel has no Landlock, so only seccomp confines this process")
        }
        status => debug!(?profile, ?status, "applied Landlock"),
    }
    let program = filter(profile).during("build the seccomp filter")?;
    seccompiler::apply_filter(&program).during("apply the seccomp filter")
}

fn restrict_files(profile: Profile<'_>) -> Result<RulesetStatus, Box<dyn std::error::Error>> {
    let abi = ABI::V6;
    let mut rules = Ruleset::default()
        .handle_access(AccessFs::from_all(abi))?
        .handle_access(AccessNet::from_all(abi))?
        .scope(Scope::from_all(abi))?
        .create()?;
    if let Profile::FileServer(shares) = profile {
        let never = AccessFs::Execute | AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev;
        for share in shares {
            let mut access = if share.read_only { AccessFs::from_read(abi) } else { AccessFs::from_all(abi) };
            if !share.source.is_dir() {
                access &= AccessFs::from_file(abi);
            }
            rules = rules.add_rule(PathBeneath::new(share.open()?, access & !never))?;
        }
    }
    Ok(rules.restrict_self()?.ruleset)
}

fn filter(profile: Profile<'_>) -> Result<BpfProgram, seccompiler::BackendError> {
    let masked = |argument, mask: c_int, value: c_int| {
        let (mask, value) = (u64::from(mask as u32), u64::from(value as u32));
        SeccompRule::new(vec![SeccompCondition::new(
            argument,
            SeccompCmpArgLen::Dword,
            SeccompCmpOp::MaskedEq(mask),
            value,
        )?])
    };
    let mut rules: BTreeMap<_, _> = COMMON.iter().chain(OLD_SYSTEM_CALLS).map(|call| (*call, Vec::new())).collect();
    rules.insert(SYS_clone, vec![masked(0, CLONE_THREAD, CLONE_THREAD)?]);
    rules.insert(SYS_mmap, vec![masked(2, PROT_EXEC, 0)?]);
    rules.insert(SYS_mprotect, vec![masked(2, PROT_EXEC, 0)?]);
    rules.insert(SYS_prctl, vec![masked(0, !0, PR_SET_NAME)?]);
    rules.insert(SYS_tgkill, vec![masked(0, !0, std::process::id() as c_int)?]);
    match profile {
        Profile::Vmm => {
            rules.insert(SYS_ioctl, vec![masked(1, 0xff00, (kvm_bindings::KVMIO << 8) as c_int)?]);
        }
        Profile::FileServer(_) => rules.extend(FILES.iter().map(|call| (*call, Vec::new()))),
        Profile::Secrets => {}
    }
    // ENOSYS makes the C library fall back from `clone3`, whose flags no filter can read, to `clone`.
    SeccompFilter::new(rules, SeccompAction::Errno(ENOSYS as u32), SeccompAction::Allow, SECCOMP_ARCH)?.try_into()
}
