//! Single files of a sandbox that runs, which its agent reads and writes.

use berth_model::{Capability, Code, Error, ProcessEvent, Result, Stream};
use berth_protocol::{CopyJob, FileAction, FileEntry, FileJob, FileReport, MAX_DATA, MAX_LISTED, UserAttributes};
use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWriteExt};

use crate::copy::{MAX_COMPLAINT, not_resumable, verdict};
use crate::input::Input;
use crate::process::Process;
use crate::sandbox::Sandbox;

/// What Linux takes.
const MAX_PATH: usize = 4095;
/// The most that the paths of one listing may take.
const MAX_LISTING: usize = 64 << 20;
/// What ext4 has room for, less its own part.
const MAX_ATTRIBUTES: usize = 3 << 10;

/// A sandbox's files, with the rights of one of its users. A path may be relative to its working folder.
#[derive(Debug, Clone)]
pub struct Files {
    sandbox: Sandbox,
    user: Option<String>,
    owner: Option<String>,
}

/// What comes from a job: reports, and then any contents. Dropping it ends the job.
#[derive(Debug)]
pub struct FileStream {
    helper: Process,
    unread: BytesMut,
    complaint: Vec<u8>,
}

fn not_understood() -> Error {
    Error::new(Code::ProtocolError, "the guest's answer about a file cannot be understood")
}

fn check_path(path: &str) -> Result {
    if path.is_empty() || path.len() > MAX_PATH || path.contains('\0') {
        return Err(Error::invalid(format!("a path has 1 to {MAX_PATH} bytes, and no zero byte; correct it")));
    }
    Ok(())
}

fn check_mode(mode: Option<u32>) -> Result<Option<u32>> {
    if mode.is_some_and(|mode| mode > 0o7777) {
        return Err(Error::invalid("a mode has only bits of permissions; give a number such as 420, which is 0o644"));
    }
    Ok(mode)
}

fn attribute_bytes(attributes: &UserAttributes) -> usize {
    // About what ext4 adds to each.
    attributes.iter().map(|(name, value)| name.len() + value.len() + 24).sum()
}

impl Sandbox {
    /// Without a user, they are those of the sandbox's own.
    pub async fn files(&self, user: Option<String>) -> Result<Files> {
        self.require_of_guest(Capability::Files).await?;
        Ok(Files { sandbox: self.clone(), user, owner: None })
    }
}

impl Files {
    /// What the result writes or makes is given to this user, which takes root's rights.
    pub fn giving_to(self, owner: String) -> Self {
        Self { owner: Some(owner), ..self }
    }
    async fn start(&self, path: &str, action: FileAction) -> Result<FileStream> {
        check_path(path)?;
        let job =
            CopyJob::File(FileJob { path: path.into(), user: self.user.clone(), owner: self.owner.clone(), action });
        Ok(FileStream { helper: self.sandbox.start_job(job).await?, unread: BytesMut::new(), complaint: Vec::new() })
    }

    async fn open(&self, path: &str, action: FileAction) -> Result<(FileEntry, FileStream)> {
        let mut stream = self.start(path, action).await?;
        Ok((stream.entry().await?, stream))
    }

    /// It does not follow a link at the path's end.
    pub async fn stat(&self, path: &str) -> Result<FileEntry> {
        self.start(path, FileAction::Stat).await?.only_entry().await
    }

    /// By name, each folder before what is in it.
    pub async fn list(&self, path: &str, depth: u32) -> Result<Vec<FileEntry>> {
        let mut stream = self.start(path, FileAction::List { depth }).await?;
        let mut entries = Vec::new();
        let mut bytes = 0;
        while let Some(report) = stream.next_report().await? {
            let FileReport::Entry(entry) = report else { return Err(not_understood()) };
            bytes += entry.path.len() + entry.owner.len() + entry.group.len();
            bytes += entry.link_target.as_ref().map_or(0, String::len);
            bytes += entry.resolved.as_ref().map_or(0, |(path, _)| path.len()) + attribute_bytes(&entry.attributes);
            if entries.len() == MAX_LISTED || bytes > MAX_LISTING {
                return Err(Error::new(Code::LimitReached, "the listing exceeds the limit of 64 MiB; list a part"));
            }
            entries.push(entry);
        }
        Ok(entries)
    }

    /// With its parents. One that is there is no error.
    pub async fn make_folder(&self, path: &str, mode: Option<u32>) -> Result<FileEntry> {
        self.start(path, FileAction::MakeFolder { mode: check_mode(mode)? }).await?.only_entry().await
    }

    pub async fn rename(&self, path: &str, to: &str) -> Result<FileEntry> {
        check_path(to)?;
        self.start(path, FileAction::Move { to: to.into() }).await?.only_entry().await
    }

    pub async fn remove(&self, path: &str, recursive: bool) -> Result {
        self.start(path, FileAction::Remove { recursive }).await?.end().await
    }

    pub async fn read(&self, path: &str, offset: u64, length: Option<u64>) -> Result<(FileEntry, FileStream)> {
        self.open(path, FileAction::Read { offset, length }).await
    }

    /// The stream is a tar archive as the guest has made it, and unchecked.
    pub async fn pack(&self, path: &str) -> Result<FileStream> {
        Ok(self.open(path, FileAction::Pack).await?.1)
    }

    /// The stream has a report for each change after this has returned.
    pub async fn watch(&self, path: &str, recursive: bool) -> Result<FileStream> {
        Ok(self.open(path, FileAction::Watch { recursive }).await?.1)
    }

    /// Makes the file's parents, and replaces it once all of `data` has arrived.
    pub async fn write(&self, path: &str, mode: Option<u32>, data: impl AsyncBufRead + Unpin) -> Result<FileEntry> {
        self.write_with(path, mode, UserAttributes::new(), data).await
    }

    /// As [`Files::write`]. The file has these attributes, and none that it had before.
    pub async fn write_with(
        &self,
        path: &str,
        mode: Option<u32>,
        attributes: UserAttributes,
        data: impl AsyncBufRead + Unpin,
    ) -> Result<FileEntry> {
        if attribute_bytes(&attributes) > MAX_ATTRIBUTES {
            return Err(Error::invalid(
                "a file's attributes exceed the limit of 3 KiB; put them in a file of their own",
            ));
        }
        let stream = self.start(path, FileAction::Write { mode: check_mode(mode)?, attributes }).await?;
        let send = send(data, stream.helper.input(), Framing::Pieces);
        while_sending(send, stream.only_entry()).await
    }

    /// Unpacks a plain tar archive in a folder, which it makes if need be.
    pub async fn extract(&self, path: &str, archive: impl AsyncBufRead + Unpin) -> Result {
        let stream = self.start(path, FileAction::Extract).await?;
        let send = send(archive, stream.helper.input(), Framing::Plain);
        while_sending(send, stream.end()).await
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Framing {
    Plain,
    /// See [`FileAction::Write`].
    Pieces,
}

/// Only a failure of `data` is an error. If the helper takes no more, that tells why.
async fn send(mut data: impl AsyncBufRead + Unpin, mut input: Input, framing: Framing) -> Result {
    loop {
        let piece =
            data.fill_buf().await.map_err(|error| Error::invalid(format!("the contents broke off: {error}")))?;
        let piece = &piece[..piece.len().min(MAX_DATA / 2)];
        let count = piece.len();
        let written = match framing {
            Framing::Plain => input.write_all(piece).await,
            Framing::Pieces => input.write_all(&[&(count as u32).to_le_bytes()[..], piece].concat()).await,
        };
        let written = if count == 0 { written.and(input.shutdown().await) } else { written };
        if written.is_err() || count == 0 {
            return Ok(());
        }
        data.consume(count);
    }
}

async fn while_sending<T>(send: impl Future<Output = Result>, answer: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        Err(error) = send => Err(error),
        answer = answer => answer,
    }
}

impl FileStream {
    /// `None` once all has come. It may be cancelled without losing any.
    pub async fn next_bytes(&mut self) -> Result<Option<Bytes>> {
        if self.unread.is_empty() { self.receive().await } else { Ok(Some(self.unread.split().freeze())) }
    }

    /// As [`FileStream::next_bytes`].
    pub async fn next_report(&mut self) -> Result<Option<FileReport>> {
        loop {
            if let Some(report) = FileReport::decode(&mut self.unread).map_err(|_| not_understood())? {
                return Ok(Some(report));
            }
            match self.receive().await? {
                Some(bytes) => self.unread.extend_from_slice(&bytes),
                None if self.unread.is_empty() => return Ok(None),
                None => return Err(not_understood()),
            }
        }
    }

    /// Has a watch report [`FileReport::CaughtUp`], after every change that has been made by now.
    pub async fn ask_to_catch_up(&mut self) {
        let mut input = self.helper.input();
        if let Err(error) = input.write_all(&[0]).await.and(input.flush().await) {
            tracing::debug!(%error, "a watch has ended, and its reports tell why");
        }
    }

    async fn entry(&mut self) -> Result<FileEntry> {
        match self.next_report().await? {
            Some(FileReport::Entry(entry)) => Ok(entry),
            _ => Err(not_understood()),
        }
    }

    async fn only_entry(mut self) -> Result<FileEntry> {
        let entry = self.entry().await?;
        self.end().await.map(|()| entry)
    }

    async fn end(mut self) -> Result {
        if self.next_bytes().await?.is_some() { Err(not_understood()) } else { Ok(()) }
    }

    async fn receive(&mut self) -> Result<Option<Bytes>> {
        loop {
            match self.helper.next().await.map_err(not_resumable)? {
                ProcessEvent::Output(Stream::Stdout, bytes) => return Ok(Some(bytes)),
                ProcessEvent::Output(Stream::Stderr, text) if self.complaint.len() < MAX_COMPLAINT => {
                    self.complaint.extend(text.into_iter().take(MAX_COMPLAINT))
                }
                ProcessEvent::Exited(status) => {
                    return verdict(status, &self.complaint)
                        .map(|()| None)
                        .map_err(|error| self.coded().unwrap_or(error));
                }
                _ => {}
            }
        }
    }

    /// The failure that the helper has named. The guest does not get to blame the host.
    fn coded(&self) -> Option<Error> {
        use Code::*;
        let complaint = String::from_utf8_lossy(&self.complaint);
        let (name, message) = complaint.trim().split_once(' ')?;
        let codes = [
            NoSuchFile,
            NoSuchUser,
            WrongFileType,
            FolderNotEmpty,
            FileDenied,
            GuestFull,
            Unsupported,
            InvalidArgument,
            LimitReached,
            CopyFailed,
        ];
        Some(Error::new(codes.into_iter().find(|code| code.name() == name)?, message))
    }
}
