//! Joins the client to the vmm and the keeper.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;

use berth_client::{Abilities, Host};
use berth_keeper::{machine_error, open_snapshot};
use berth_model::{NoKvm, Result};
use berth_store::SavedMachine;
use berth_vmm::{confine, host};

use crate::keeper::take_standby;

#[derive(Debug)]
pub struct ThisHost;

impl Host for ThisHost {
    fn kvm(&self) -> Result<(), NoKvm> {
        host::kvm().map_err(|why| NoKvm { cause: why.to_string(), remedy: why.remedy() })
    }

    fn abilities(&self) -> Abilities {
        Abilities {
            emulator: host::QEMU,
            seccomp: confine::has_seccomp(),
            landlock_version: confine::landlock_version(),
        }
    }

    fn check_kernel(&self, kernel: &File) -> Result {
        host::check_kernel(kernel).map_err(machine_error)
    }

    fn check_snapshot(&self, folder: &Path) -> Result {
        open_snapshot(&SavedMachine::at(folder))?.check_cpu().map_err(machine_error)
    }

    fn wake_standby(&self, boot: &str, folder_lock: &File, launcher: &UnixStream) -> Option<io::Result<()>> {
        Some(take_standby()?.wake(boot, folder_lock, launcher))
    }
}
