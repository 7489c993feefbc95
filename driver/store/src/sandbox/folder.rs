//! A sandbox's files, and the three locks that make its listing true.
//!
//! - The folder's own lock is held by whoever creates, starts or removes the sandbox, and handed to a new keeper.
//! - The keeper holds a record lock for as long as it lives. A free one means that no keeper does, whatever the files say.
//! - The disk's lock is shared with the machine's processes, so it is free once the last of them has died.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use berth_model::{Error, Name, Result, at};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, getsockopt, socket, sockopt};
use tracing::warn;

use crate::files::{self, Wait};
use crate::image_disk::ImageDisk;
use crate::ssh::SshKeys;

pub const SPEC: &str = "spec.json";
/// Without its spec a sandbox's disk is of no use, so its keeper keeps a second copy.
pub const SPEC_COPY: &str = "spec.copy.json";
const KEEPER_LOCK: &str = "keeper.lock";

#[derive(Debug, Clone)]
pub struct SandboxFolder {
    path: PathBuf,
    name: Name,
    ssh: SshKeys,
}

/// A short path to a socket in a sandbox's folder, because a socket's path may have only 107 bytes.
#[derive(Debug)]
pub struct SocketPath {
    path: PathBuf,
    /// The path leads through this descriptor.
    _folder: File,
}

impl AsRef<Path> for SocketPath {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}

fn whole_file_lock() -> libc::flock {
    libc::flock { l_type: libc::F_WRLCK as i16, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 }
}

impl SandboxFolder {
    pub(crate) fn new(path: PathBuf, name: Name, ssh: SshKeys) -> Self {
        Self { path, name, ssh }
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn ssh(&self) -> &SshKeys {
        &self.ssh
    }

    /// The sandbox of its own in which this one's files are reached while this does not run. Its disk is a link to this
    /// one's, so it has that disk's lock.
    pub fn helper(&self) -> Self {
        let path = self.path.join("helper");
        Self { ssh: SshKeys::new(path.clone()), path, name: self.name.clone() }
    }

    /// Makes it the working folder of this process. The result leads there whatever the sandbox is renamed to.
    pub fn enter(&self) -> Result<Self> {
        self.or_missing(std::env::set_current_dir(&self.path))?;
        Ok(Self { path: ".".into(), ..self.clone() })
    }

    /// Both folders' locks must be held, and the other must be empty.
    pub fn rename(&self, to: &Self) -> Result {
        to.ssh.trust(&to.name, &self.spec()?.host_seed)?;
        fs::rename(&self.path, &to.path).map_err(at(&to.path))?;
        self.ssh.distrust(&self.name)
    }

    /// Removes what killed commands and keepers have left. The folder's lock must be held, and no keeper may live.
    pub fn tidy(&self) -> Result {
        for entry in files::entries(&self.path)? {
            let name = entry.name.as_str();
            if name.starts_with(".new") || name.starts_with("disk.") && name.ends_with(".new") {
                files::remove(&entry.path)?;
            }
        }
        [self.staging(), self.restored_disk(), self.woken_path()].iter().try_for_each(|path| files::remove_any(path))
    }

    /// Apart from the folder itself, whose lock means something else.
    pub(super) fn staging(&self) -> PathBuf {
        self.path.join("staging")
    }

    pub(super) fn woken_path(&self) -> PathBuf {
        self.path.join("woken")
    }

    /// A hard link to the image's disk.
    pub fn image(&self) -> PathBuf {
        self.path.join("image")
    }

    pub fn disk(&self) -> PathBuf {
        self.path.join("disk")
    }

    /// Where a snapshot's disk waits until the generation that it replaces has ended.
    pub fn restored_disk(&self) -> PathBuf {
        self.path.join("disk.restored")
    }

    pub fn ledger(&self) -> PathBuf {
        self.path.join("processes.jsonl")
    }

    pub fn event_log(&self) -> PathBuf {
        self.path.join("events.jsonl")
    }

    pub fn console_log(&self) -> PathBuf {
        self.path.join("console.log")
    }

    pub fn keeper_log(&self) -> PathBuf {
        self.path.join("keeper.log")
    }

    /// Where the keeper listens.
    pub fn keeper_socket(&self) -> Result<SocketPath> {
        self.socket("socket")
    }

    /// Where the parts of a machine meet while it starts.
    pub fn machine_socket(&self) -> Result<SocketPath> {
        self.socket("vhost")
    }

    pub fn remove_keeper_socket(&self) -> Result {
        files::remove(&self.path.join("socket"))
    }

    fn socket(&self, name: &str) -> Result<SocketPath> {
        let folder = self.or_missing(File::open(&self.path))?;
        Ok(SocketPath { path: format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into(), _folder: folder })
    }

    fn or_missing<T>(&self, result: io::Result<T>) -> Result<T> {
        files::if_present(&self.path, result)?.ok_or_else(|| Error::NoSuchSandbox(self.name.clone()))
    }

    pub fn lock(&self, wait: Wait) -> Result<File> {
        loop {
            let locked = self.or_missing(files::lock(&self.path, wait))?;
            // It may have been removed, and made anew, during the wait.
            if self.or_missing(self.path.metadata())?.ino() == locked.metadata()?.ino() {
                return Ok(locked);
            }
        }
    }

    /// Takes the name for a new sandbox, and returns the lock on its empty folder.
    pub fn claim(&self, wait: Wait) -> Result<File> {
        loop {
            files::make_folder(&self.path)?;
            let lock = match self.lock(wait) {
                Err(Error::NoSuchSandbox(_)) => continue,
                lock => lock?,
            };
            let present = files::entries(&self.path)?;
            if present.is_empty() {
                return Ok(lock);
            }
            if present.iter().any(|entry| entry.name == SPEC || entry.name == SPEC_COPY) {
                return Err(Error::NameTaken(self.name.clone()));
            }
            // A killed command's leftovers.
            self.erase()?;
        }
    }

    /// Succeeds once no process has the disk.
    pub fn disk_released(&self, wait: Wait) -> Result {
        // NFS locks only a file that is open for writing, and a sandbox there must still be removable.
        let locked = File::options().write(true).open(self.disk()).and_then(|disk| files::lock_open(disk, wait));
        files::if_present(&self.disk(), locked).map(drop)
    }

    /// Marks the calling process as the keeper, until the result is closed.
    pub fn become_keeper(&self) -> Result<File> {
        let path = self.path.join(KEEPER_LOCK);
        let file = files::private().open(&path).map_err(at(&path))?;
        fcntl(&file, FcntlArg::F_SETLK(&whole_file_lock())).map_err(at(&path))?;
        Ok(file)
    }

    /// A keeper must not ask this of its own sandbox: closing the file would give up its lock.
    pub fn keeper_pid(&self) -> Result<Option<i32>> {
        let path = self.path.join(KEEPER_LOCK);
        let Some(file) = files::if_present(&path, File::open(&path))? else { return self.listener_pid() };
        let mut lock = whole_file_lock();
        fcntl(file, FcntlArg::F_GETLK(&mut lock)).map_err(at(&path))?;
        Ok((lock.l_type != libc::F_UNLCK as i16).then_some(lock.l_pid))
    }

    /// Finds a keeper whose lock has been deleted.
    fn listener_pid(&self) -> Result<Option<i32>> {
        let path = match self.keeper_socket() {
            Err(Error::NoSuchSandbox(_)) => return Ok(None),
            path => path?,
        };
        let socket =
            socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)?;
        match connect(socket.as_raw_fd(), &UnixAddr::new(path.as_ref())?) {
            Ok(()) => Ok(Some(getsockopt(&socket, sockopt::PeerCredentials)?.pid())),
            Err(Errno::ENOENT | Errno::ECONNREFUSED) => Ok(None),
            Err(errno) => Err(at(&self.path)(errno)),
        }
    }

    pub fn link_image(&self, disk: &Path) -> Result {
        ImageDisk::link(disk, &self.image())
    }

    /// The folder's lock must be held.
    pub fn erase(&self) -> Result {
        for file in [SPEC_COPY, SPEC] {
            files::remove_any(&self.path.join(file))?;
        }
        if let Err(error) = self.ssh.distrust(&self.name) {
            warn!(%error, "cannot remove a sandbox's host key");
        }
        // Clients wait for whoever holds the keeper's lock, so that file goes last.
        for entry in files::entries(&self.path)?.iter().filter(|entry| entry.name != KEEPER_LOCK) {
            files::remove_any(&entry.path)?;
        }
        files::remove_tree(&self.path)
    }
}
