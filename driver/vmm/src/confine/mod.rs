//! What the vmm, the file server and the helper for secrets give up before they touch anything of a guest's.
//!
//! Landlock takes the file system away, and a seccomp allow-list all system calls but a few. Both set
//! `no_new_privs`, and threads made later inherit both.

mod calls;
mod profile;

use landlock::{
    ABI, Access, AccessFs, AccessNet, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus, Scope,
};
use libc::{PR_GET_SECCOMP, SYS_landlock_create_ruleset, c_long, prctl, syscall};
use tracing::{debug, warn};

pub use self::profile::Profile;
use crate::error::{During, Error};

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
    let program = calls::filter(profile).during("build the seccomp filter")?;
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
