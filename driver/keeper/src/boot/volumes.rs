//! Takes a sandbox's volumes for its machine. One sandbox writes a volume, or many read it.

use berth_model::{Code, Error, NamedVolume, Result};
use berth_store::files::Wait;
use berth_store::{Home, SandboxFolder};
use berth_vmm::Volume;

/// `own` is the sandbox's folder, by its whole path.
pub fn attach(home: &Home, own: &SandboxFolder, mount: &NamedVolume) -> Result<Volume> {
    let NamedVolume { name, read_only, .. } = mount;
    let volume = home.volumes().open(name)?;
    let _one_at_a_time = volume.lock()?;
    let file = home.try_attach(own, mount)?.map_or_else(|| volume.attach(*read_only, Wait::Yes), Ok)?;
    if !read_only {
        volume.set_dirty(true)?;
    } else if volume.is_dirty() {
        return Err(Error::new(Code::VolumeInUse, format!("a writer of volume {name} has only just ended; try again")));
    }
    Ok(Volume { file, read_only: *read_only })
}
