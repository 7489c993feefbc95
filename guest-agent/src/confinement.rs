//! What the processes of a pod's container give up before they execute, in the order in which runc does it.
//!
//! The methods that take `run` are called in a child that shares the agent's memory, so they must not allocate.

use std::ffi::{CString, c_long};
use std::io;
use std::path::Path;

use berth_protocol::{CapabilitySets, Privileges};
use libc::*;

use crate::bpf;

const CAP_SYS_ADMIN: u64 = 21;
const CAPABILITY_VERSION_3: u32 = 0x2008_0522;

/// Makes a system call, and returns its error's number. Each pointer that it is given must be valid.
pub type Run<'a> = &'a dyn Fn(c_long, [usize; 4]) -> Result<(), i32>;

#[derive(Debug)]
struct MountCall {
    /// It is the type of file system too, where one is needed.
    source: CString,
    target: CString,
    flags: c_ulong,
}

#[derive(Debug)]
pub struct Confinement {
    pub groups: Vec<u32>,
    capabilities: CapabilitySets,
    no_new_privileges: bool,
    seccomp: Vec<Vec<u64>>,
    mounts: Vec<MountCall>,
}

impl Confinement {
    pub fn new(privileges: Privileges) -> io::Result<Self> {
        let Privileges { groups, capabilities, no_new_privileges, seccomp, read_only_paths, masked_paths } = privileges;
        if capabilities.bounding >> CAP_SYS_ADMIN & 1 == 0 {
            bpf::forbid_block_devices()?;
        }
        let mut mounts = Vec::new();
        let mut add = |source: &str, target: &str, flags| -> io::Result<()> {
            mounts.push(MountCall { source: CString::new(source)?, target: CString::new(target)?, flags });
            Ok(())
        };
        for path in read_only_paths.iter().filter(|path| Path::new(path).exists()) {
            add(path, path, MS_BIND | MS_REC)?;
            add(path, path, MS_BIND | MS_REMOUNT | MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC)?;
        }
        for path in masked_paths.iter().filter(|path| Path::new(path).exists()) {
            if Path::new(path).is_dir() { add("tmpfs", path, MS_RDONLY) } else { add("/dev/null", path, MS_BIND) }?;
        }
        Ok(Self { groups, capabilities, no_new_privileges, seccomp, mounts })
    }

    /// For the first process in a mount namespace.
    pub fn cover_paths(&self, run: Run<'_>) -> Result<(), i32> {
        self.mounts.iter().try_for_each(|MountCall { source, target, flags }| {
            let source = source.as_ptr() as usize;
            run(SYS_mount, [source, target.as_ptr() as usize, source, *flags as usize])
        })
    }

    pub fn before_change_of_user(&self, run: Run<'_>) -> Result<(), i32> {
        for capability in members(!self.capabilities.bounding) {
            match run(SYS_prctl, [PR_CAPBSET_DROP as usize, capability, 0, 0]) {
                // This kernel has no more.
                Err(EINVAL) => break,
                dropped => dropped?,
            }
        }
        // A filter takes either `no_new_privs`, or a capability that is about to go.
        if !self.no_new_privileges {
            self.filter_system_calls(run)?;
        }
        run(SYS_prctl, [PR_SET_KEEPCAPS as usize, 1, 0, 0])
    }

    pub fn after_change_of_user(&self, run: Run<'_>) -> Result<(), i32> {
        let CapabilitySets { effective, permitted, inheritable, ambient, .. } = self.capabilities;
        let header = [CAPABILITY_VERSION_3, 0];
        let halves = [0, 32].map(|shift| [effective, permitted, inheritable].map(|set| (set >> shift) as u32));
        run(SYS_capset, [header.as_ptr() as usize, halves.as_ptr() as usize, 0, 0])?;
        for capability in members(ambient & permitted & inheritable) {
            run(SYS_prctl, [PR_CAP_AMBIENT as usize, PR_CAP_AMBIENT_RAISE as usize, capability, 0])?;
        }
        if self.no_new_privileges {
            run(SYS_prctl, [PR_SET_NO_NEW_PRIVS as usize, 1, 0, 0])?;
            self.filter_system_calls(run)?;
        }
        Ok(())
    }

    fn filter_system_calls(&self, run: Run<'_>) -> Result<(), i32> {
        self.seccomp.iter().try_for_each(|instructions| {
            let program =
                sock_fprog { len: instructions.len() as u16, filter: instructions.as_ptr().cast_mut().cast() };
            run(SYS_seccomp, [SECCOMP_SET_MODE_FILTER as usize, 0, &raw const program as usize, 0])
        })
    }
}

fn members(set: u64) -> impl Iterator<Item = usize> {
    (0..64).filter(move |bit| set >> bit & 1 == 1)
}
