//! Compiles a seccomp profile for the guest's kernel.
//!
//! A filter has one action, so a profile becomes several. Linux runs them all, and takes the strictest answer.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use oci_spec::runtime::{
    LinuxSeccomp, LinuxSeccompAction as Action, LinuxSeccompArg, LinuxSeccompOperator as Operator,
};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule, TargetArch,
};
use syscalls::x86_64::Sysno;
use tracing::warn;

use super::refusal::refuse;

/// A system call's ways to match. With none, it always does.
type Rules = BTreeMap<i64, Vec<SeccompRule>>;

/// Those of x86-64's system calls lie below this.
const NUMBERS: i64 = 512;

pub fn compile(profile: &LinuxSeccomp) -> Result<Vec<Vec<u64>>> {
    let default = action(profile.default_action(), profile.default_errno_ret())?;
    let is_lenient = matches!(default, SeccompAction::Allow | SeccompAction::Log);
    let mut named = Rules::new();
    let mut strict: Vec<(SeccompAction, Rules)> = Vec::new();
    for entry in profile.syscalls().iter().flatten() {
        let action = action(entry.action(), entry.errno_ret())?;
        let conditions = entry.args().iter().flatten().map(condition).collect::<Result<Vec<_>>>()?;
        let rule = if conditions.is_empty() { None } else { Some(SeccompRule::new(conditions)?) };
        if action != SeccompAction::Allow && strict.last().is_none_or(|(last, _)| *last != action) {
            strict.push((action.clone(), Rules::new()));
        }
        for name in entry.names() {
            // A profile names the calls of other architectures too, so as in runc an unknown one is no error.
            let Ok(call) = name.parse::<Sysno>() else {
                if is_lenient && action != SeccompAction::Allow {
                    warn!(name, "the seccomp profile forbids a system call that x86-64 lacks; check its spelling");
                }
                continue;
            };
            add(&mut named, call, rule.clone());
            if let Some((_, rules)) = strict.last_mut().filter(|_| action != SeccompAction::Allow) {
                add(rules, call, rule.clone());
            }
        }
    }
    if !is_lenient {
        // As in runc, a call that is newer than the profile seems to be missing, so that a program uses an older one.
        let newest = named.keys().max().copied().unwrap_or_default();
        // One of them must still install the last filter.
        let newer = (newest + 1..NUMBERS).filter(|call| *call != libc::SYS_seccomp);
        let newer: Rules = newer.map(|call| (call, Vec::new())).collect();
        named.extend(newer.clone());
        strict.push((SeccompAction::Errno(libc::ENOSYS as u32), newer));
    }
    let mut filters = Vec::new();
    for (action, rules) in strict {
        filters.push(filter(rules, action, SeccompAction::Allow)?);
    }
    // Last, since it may forbid the call that installs a filter.
    if default != SeccompAction::Allow {
        filters.push(filter(named, SeccompAction::Allow, default)?);
    }
    Ok(filters)
}

fn add(rules: &mut Rules, call: Sysno, rule: Option<SeccompRule>) {
    let always_matches = rules.get(&call.id().into()).is_some_and(Vec::is_empty);
    let ways = rules.entry(call.id().into()).or_default();
    match rule {
        Some(_) if always_matches => {}
        Some(rule) => ways.push(rule),
        None => ways.clear(),
    }
}

fn filter(rules: Rules, on_match: SeccompAction, otherwise: SeccompAction) -> Result<Vec<u64>> {
    let filter = SeccompFilter::new(rules, otherwise, on_match, TargetArch::x86_64);
    let program = filter.and_then(BpfProgram::try_from).context("compiling the seccomp profile")?;
    let pack = |step: &seccompiler::sock_filter| {
        u64::from(step.code) | u64::from(step.jt) << 16 | u64::from(step.jf) << 24 | u64::from(step.k) << 32
    };
    Ok(program.iter().map(pack).collect())
}

fn action(action: Action, errno: Option<u32>) -> Result<SeccompAction> {
    let errno = errno.unwrap_or(libc::EPERM as u32);
    Ok(match action {
        Action::ScmpActAllow => SeccompAction::Allow,
        Action::ScmpActErrno => SeccompAction::Errno(errno),
        Action::ScmpActKill | Action::ScmpActKillThread => SeccompAction::KillThread,
        Action::ScmpActKillProcess => SeccompAction::KillProcess,
        Action::ScmpActLog => SeccompAction::Log,
        Action::ScmpActTrace => SeccompAction::Trace(errno),
        Action::ScmpActTrap => SeccompAction::Trap,
        Action::ScmpActNotify => return Err(refuse("a seccomp profile with SCMP_ACT_NOTIFY")),
    })
}

fn condition(argument: &LinuxSeccompArg) -> Result<SeccompCondition> {
    let (operator, value) = match argument.op() {
        Operator::ScmpCmpEq => (SeccompCmpOp::Eq, argument.value()),
        Operator::ScmpCmpNe => (SeccompCmpOp::Ne, argument.value()),
        Operator::ScmpCmpLt => (SeccompCmpOp::Lt, argument.value()),
        Operator::ScmpCmpLe => (SeccompCmpOp::Le, argument.value()),
        Operator::ScmpCmpGt => (SeccompCmpOp::Gt, argument.value()),
        Operator::ScmpCmpGe => (SeccompCmpOp::Ge, argument.value()),
        Operator::ScmpCmpMaskedEq => (SeccompCmpOp::MaskedEq(argument.value()), argument.value_two().unwrap_or(0)),
    };
    Ok(SeccompCondition::new(argument.index().try_into()?, SeccompCmpArgLen::Qword, operator, value)?)
}

#[cfg(test)]
mod tests {
    use nix::errno::Errno;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_call_that_is_newer_than_the_profile_seems_to_be_missing() {
        let for_a_thread = "exit futex madvise mmap mprotect munmap rt_sigprocmask sigaltstack write brk openat";
        let allowed = json!({"names": for_a_thread.split(' ').collect::<Vec<_>>(), "action": "SCMP_ACT_ALLOW"});
        let profile = json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [allowed]});
        let filters = compile(&serde_json::from_value(profile).unwrap()).unwrap();
        let unpack = |word: &u64| seccompiler::sock_filter {
            code: *word as u16,
            jt: (word >> 16) as u8,
            jf: (word >> 24) as u8,
            k: (word >> 32) as u32,
        };
        let confined = move || {
            for filter in filters {
                seccompiler::apply_filter(&filter.iter().map(unpack).collect::<Vec<_>>()).unwrap();
            }
            // SAFETY: neither call takes a pointer, and the second has an empty range.
            [libc::SYS_getppid, libc::SYS_close_range]
                .map(|call| Errno::result(unsafe { libc::syscall(call, 1, 0, 0) }))
        };
        assert_eq!(std::thread::spawn(confined).join().unwrap(), [Err(Errno::EPERM), Err(Errno::ENOSYS)]);
    }
}
