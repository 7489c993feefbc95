//! The system calls that each confined process may make, and the seccomp filter that allows no other.

use std::collections::BTreeMap;
use std::mem::offset_of;

use libc::*;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

use super::profile::Profile;
use crate::arch::host::{AUDIT_ARCH, OLD_SYSTEM_CALLS, SECCOMP_ARCH};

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

pub fn filter(profile: Profile<'_>) -> Result<BpfProgram, BackendError> {
    Ok([allow_outright(&unconditional(profile)), check_arguments(profile)?].concat())
}

fn unconditional(profile: Profile<'_>) -> Vec<c_long> {
    let own = if matches!(profile, Profile::FileServer(_)) { FILES } else { &[] };
    [COMMON, OLD_SYSTEM_CALLS, own].concat()
}

/// The start of a filter, which leaves every other call and architecture to what follows.
///
/// Linux compiles a filter and then tries it on every call. That is a twentieth of a start if each call takes the five
/// instructions that seccompiler gives it, so here it takes one.
fn allow_outright(calls: &[c_long]) -> BpfProgram {
    let to_end = u8::try_from(calls.len() + 3).expect("a jump can pass over our lists");
    let mut program = vec![load(offset_of!(seccomp_data, arch)), if_equal(AUDIT_ARCH, 0, to_end)];
    program.push(load(offset_of!(seccomp_data, nr)));
    for (call, to_allow) in calls.iter().zip((1..=to_end - 3).rev()) {
        program.push(if_equal(*call as u32, to_allow, 0));
    }
    program.extend([step(BPF_JMP | BPF_JA, 1), step(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)]);
    program
}

fn step(code: u32, operand: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k: operand }
}

fn load(offset: usize) -> sock_filter {
    step(BPF_LD | BPF_W | BPF_ABS, offset as u32)
}

/// Each outcome skips so many instructions.
fn if_equal(value: u32, then: u8, otherwise: u8) -> sock_filter {
    sock_filter { jt: then, jf: otherwise, ..step(BPF_JMP | BPF_JEQ | BPF_K, value) }
}

fn check_arguments(profile: Profile<'_>) -> Result<BpfProgram, BackendError> {
    let mut rules = BTreeMap::from([
        (SYS_clone, masked(0, CLONE_THREAD, CLONE_THREAD)?),
        (SYS_mmap, masked(2, PROT_EXEC, 0)?),
        (SYS_mprotect, masked(2, PROT_EXEC, 0)?),
        (SYS_prctl, masked(0, !0, PR_SET_NAME)?),
        (SYS_tgkill, masked(0, !0, std::process::id() as c_int)?),
    ]);
    if matches!(profile, Profile::Vmm) {
        rules.insert(SYS_ioctl, masked(1, 0xff00, (kvm_bindings::KVMIO << 8) as c_int)?);
    }
    // ENOSYS makes the C library fall back from `clone3`, whose flags no filter can read, to `clone`.
    SeccompFilter::new(rules, SeccompAction::Errno(ENOSYS as u32), SeccompAction::Allow, SECCOMP_ARCH)?.try_into()
}

fn masked(argument: u8, mask: c_int, value: c_int) -> Result<Vec<SeccompRule>, BackendError> {
    let (mask, value) = (u64::from(mask as u32), u64::from(value as u32));
    let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(mask), value)?;
    Ok(vec![SeccompRule::new(vec![condition])?])
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use nix::errno::Errno;

    use super::*;

    /// As a last argument, it makes a call that the filter allows fail with `EDOM`, and do nothing.
    const DRY_RUN: u32 = 0x0d27_4a11;
    /// Linux asks no filter about `uretprobe` and `uprobe`.
    const UNFILTERED: [c_long; 2] = [335, 336];

    /// Asks Linux about every number, those of x32 too, with arguments that are zero.
    fn allowed_by(profile: Profile<'_>) -> BTreeSet<c_long> {
        let dry_run = [
            load(offset_of!(seccomp_data, args) + 5 * 8),
            if_equal(DRY_RUN, 0, 1),
            step(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EDOM as u32),
            step(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        ];
        seccompiler::apply_filter(&dry_run).unwrap();
        seccompiler::apply_filter(&filter(profile).unwrap()).unwrap();
        // SAFETY: no call that has this last argument is carried out.
        let ask = |call| Errno::result(unsafe { syscall(call, 0_u64, 0_u64, 0_u64, 0_u64, 0_u64, u64::from(DRY_RUN)) });
        let numbers = (0..600).filter(|call| !UNFILTERED.contains(call)).flat_map(|call| [call, call | 1 << 30]);
        let allowed = numbers.filter(|call| ask(*call) != Err(Errno::ENOSYS)).collect();
        // SAFETY: it changes nothing. It leaves the last argument's register clear for the thread's own calls.
        unsafe { syscall(SYS_getpid, 0_u64, 0_u64, 0_u64, 0_u64, 0_u64, 0_u64) };
        allowed
    }

    #[test]
    fn a_filter_allows_its_lists_and_no_other_call() {
        for (profile, own) in [(Profile::Vmm, &[][..]), (Profile::Secrets, &[]), (Profile::FileServer(&[]), FILES)] {
            let listed = [COMMON, OLD_SYSTEM_CALLS, own, &[SYS_mmap, SYS_mprotect]].concat();
            let allowed = std::thread::spawn(move || allowed_by(profile)).join().unwrap();
            assert_eq!(allowed, listed.into_iter().collect(), "{profile:?}");
        }
    }
}
