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
use std::time::Duration;

use berth_runtime::pidfd::Pidfd;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::Signal;

use super::info::Status;
use super::spec::Spec;
use crate::error::{Error, Result, at};
use crate::{Name, State, ssh, stored};

/// How long a keeper that was told to end at once may take.
const KILL_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, Clone)]
pub struct Folder {
    pub home: PathBuf,
    pub name: Name,
    pub path: PathBuf,
}

pub fn whole_file_lock() -> libc::flock {
    libc::flock { l_type: libc::F_WRLCK as i16, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 }
}

async fn wait_for_lock(file: File) -> Result<File> {
    if file.try_lock().is_ok() { Ok(file) } else { stored::blocking(move || Ok(file.lock().map(|()| file)?)).await }
}

impl Folder {
    pub fn new(home: &Path, name: Name) -> Self {
        Self { home: home.into(), path: home.join("sandboxes").join(name.to_string()), name }
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub fn image(&self) -> PathBuf {
        self.file("image")
    }

    pub fn disk(&self) -> PathBuf {
        self.file("disk")
    }

    pub fn events(&self) -> PathBuf {
        self.file("events.jsonl")
    }

    pub fn console(&self) -> PathBuf {
        self.file("console.log")
    }

    pub fn ledger(&self) -> PathBuf {
        self.file("processes.jsonl")
    }

    /// A short path to an open folder, because a socket's path may have only 107 bytes.
    pub fn short_path(folder: &File) -> PathBuf {
        format!("/proc/self/fd/{}", folder.as_raw_fd()).into()
    }

    fn missing(&self) -> Error {
        Error::NoSuchSandbox(self.name.clone())
    }

    pub fn open(&self) -> Result<File> {
        File::open(&self.path).map_err(|error| {
            if error.kind() == io::ErrorKind::NotFound { self.missing() } else { at(&self.path)(error) }
        })
    }

    pub async fn lock(&self) -> Result<File> {
        loop {
            let folder = wait_for_lock(self.open()?).await?;
            // It may have been removed, and made anew, during the wait.
            if self.open()?.metadata()?.ino() == folder.metadata()?.ino() {
                return Ok(folder);
            }
        }
    }

    /// Takes the name for a new sandbox, and returns the lock on its empty folder.
    pub async fn claim(&self) -> Result<File> {
        loop {
            stored::make_folder(&self.path)?;
            match self.lock().await {
                Err(Error::NoSuchSandbox(_)) => {}
                Ok(_) if self.file("spec.json").exists() => return Err(Error::NameTaken(self.name.clone())),
                // A killed command's leftovers.
                Ok(_lock) if stored::entries(&self.path).next().is_some() => self.erase()?,
                lock => return lock,
            }
        }
    }

    /// The sandbox exists from the moment that this file does.
    pub fn write_spec(&self, spec: &Spec) -> Result {
        stored::write(&self.file("spec.json"), spec, !spec.options.auto_remove)
    }

    pub fn spec(&self) -> Result<Spec> {
        stored::read(&self.file("spec.json"))?.ok_or_else(|| self.missing())
    }

    pub fn write_status(&self, status: &Status) -> Result {
        stored::write(&self.file("state.json"), status, false)
    }

    /// What the last keeper wrote.
    pub fn written_status(&self) -> Result<Status> {
        match stored::read(&self.file("state.json")) {
            // It is not synced, so a power cut can leave it empty.
            Err(Error::File { .. }) => Ok(Status { state: State::Starting, ..Status::default() }),
            status => Ok(status?.unwrap_or_default()),
        }
    }

    /// What the last keeper wrote, corrected if that has died.
    pub fn status(&self) -> Result<Status> {
        loop {
            let (status, alive) = (self.written_status()?, self.keeper_pid()?.is_some());
            if alive || status.state.has_ended() {
                return Ok(status);
            }
            // Unless it wrote its last word in between.
            if self.written_status()? == status {
                let reason = Some("the keeper died".into());
                return Ok(Status {
                    state: State::Crashed,
                    reason,
                    keeper_pid: None,
                    vmm_pid: None,
                    ports: Vec::new(),
                    ..status
                });
            }
        }
    }

    fn keeper_pid(&self) -> Result<Option<i32>> {
        let Ok(file) = File::open(self.file("keeper.lock")) else { return Ok(None) };
        let mut lock = whole_file_lock();
        fcntl(file, FcntlArg::F_GETLK(&mut lock))?;
        Ok((lock.l_type != libc::F_UNLCK as i16).then_some(lock.l_pid))
    }

    pub fn keeper(&self) -> Result<Option<Pidfd>> {
        let Some(pid) = self.keeper_pid()? else { return Ok(None) };
        let process = Pidfd::open(pid);
        if self.keeper_pid()? == Some(pid) { Ok(Some(process?)) } else { Ok(None) }
    }

    /// Ends any keeper with `signal`, by force if need be, and waits until no process has the disk.
    pub async fn kill(&self, signal: Signal) -> Result {
        if let Some(keeper) = self.keeper()? {
            keeper.signal(signal);
            keeper.signal(Signal::SIGCONT);
            if tokio::time::timeout(KILL_PATIENCE, keeper.ended()).await.is_err() {
                keeper.signal(Signal::SIGKILL);
                keeper.ended().await?;
            }
        }
        self.disk_released().await
    }

    pub async fn disk_released(&self) -> Result {
        let Ok(disk) = File::open(self.disk()) else { return Ok(()) };
        wait_for_lock(disk).await.map(drop)
    }

    /// The folder's lock must be held.
    pub fn erase(&self) -> Result {
        let _ = fs::remove_file(self.file("spec.json"));
        let _ = fs::remove_file(ssh::known_hosts(&self.home, &self.name));
        // Clients wait for whoever holds this file, so it goes last.
        stored::entries(&self.path)
            .filter(|(name, _)| name != "keeper.lock")
            .for_each(|(_, path)| _ = fs::remove_file(path));
        match fs::remove_dir_all(&self.path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(at(&self.path)(error)),
            _ => Ok(()),
        }
    }
}
