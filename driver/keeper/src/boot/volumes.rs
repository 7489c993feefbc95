//! Takes a sandbox's volumes for its machine. One sandbox writes a volume, or many read it.

use berth_model::{Code, Error, NamedVolume, Result};
use berth_store::files::{self, Wait};
use berth_store::{Home, SandboxFolder};
use berth_vmm::Volume;

/// `own` is the sandbox's folder, by its whole path.
pub fn attach(home: &Home, own: &SandboxFolder, mount: &NamedVolume) -> Result<Volume> {
    let NamedVolume { name, read_only, .. } = mount;
    let volume = home.volumes().open(name)?;
    let _one_at_a_time = volume.lock()?;
    let free = match volume.attach(*read_only, Wait::No) {
        Err(error) if files::is_busy(&error) => None,
        file => Some(file?),
    };
    let others = home.mounters(name)?.into_iter().filter(|other| other.folder.path() != own.path());
    for other in others.filter(|other| !(*read_only && other.read_only)) {
        let is_suspended = other.folder.is_suspended();
        if is_suspended || (free.is_none() && other.folder.keeper_pid()?.is_some()) {
            let holder = other.folder.name();
            let use_of_it = if other.read_only { "read" } else { "written" };
            let state = if is_suspended { ", which is suspended" } else { "" };
            let remedy = format!("run `berth stop {holder}` first, or mount it with :ro in both");
            let message = format!("volume {name} is being {use_of_it} by sandbox {holder}{state}; {remedy}");
            return Err(Error::new(Code::VolumeInUse, message));
        }
    }
    // Otherwise a machine has it whose keeper has died, and that follows at once.
    let file = free.map_or_else(|| volume.attach(*read_only, Wait::Yes), Ok)?;
    if !read_only {
        volume.set_dirty(true)?;
    } else if volume.is_dirty() {
        return Err(Error::new(Code::VolumeInUse, format!("a writer of volume {name} has only just ended; try again")));
    }
    Ok(Volume { file, read_only: *read_only })
}
