//! Serves one host folder over virtio-fs, in a confined process.

use std::convert::Infallible;
use std::os::unix::net::UnixListener;
use std::sync::Arc;

use fs_vhost_user_backend::VhostUserDaemon;
use fs_vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};
use nix::unistd::{getegid, geteuid};
use virtiofsd::filesystem::{FileSystem, SerializableFileSystem};
use virtiofsd::passthrough::read_only::PassthroughFsRo;
use virtiofsd::passthrough::{Config, PassthroughFs};
use virtiofsd::soft_idmap::cmdline::IdMap;
use virtiofsd::vhost_user::VhostUserFsBackendBuilder;

use crate::confine::{self, Profile};
use crate::error::{During, Error};
use crate::share::Share;

pub fn run(share: &Share, listener: UnixListener) -> Result<Infallible, Error> {
    // Whoever writes in the guest, the file is the invoking user's; and that user's files are the sandbox user's.
    let map = |host, guest| {
        let inward = IdMap::SquashHost { from_host: host, to_guest: guest, count: 1 };
        Some(vec![IdMap::SquashGuest { from_guest: 0, to_host: host, count: u32::MAX }, inward])
    };
    let config = Config {
        root_dir: share.folder.to_str().ok_or("its path is not UTF-8").during("share a folder")?.into(),
        uid_map: map(geteuid().as_raw(), share.guest_uid),
        gid_map: map(getegid().as_raw(), share.guest_gid),
        ..Config::default()
    };
    if share.read_only {
        serve(PassthroughFsRo::new(config).during("open a shared folder")?, share, listener)
    } else {
        serve(PassthroughFs::new(config).during("open a shared folder")?, share, listener)
    }
}

fn serve<F>(files: F, share: &Share, listener: UnixListener) -> Result<Infallible, Error>
where
    F: FileSystem + SerializableFileSystem + Send + Sync + 'static,
{
    let backend =
        VhostUserFsBackendBuilder::default().set_thread_pool_size(0).build(files).during("start the file server")?;
    confine::apply(Profile::FileServer { folder: &share.folder, read_only: share.read_only })?;
    let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
    let mut daemon = VhostUserDaemon::new("files".into(), Arc::new(backend), memory).during("start the file server")?;
    daemon.start(&mut fs_vhost::vhost_user::Listener::from(listener)).during("start the file server")?;
    tracing::info!(folder = ?share.folder, read_only = share.read_only, "serving a shared folder");
    daemon.wait().during("serve files")?;
    Err("the machine hung up").during("serve files")
}
