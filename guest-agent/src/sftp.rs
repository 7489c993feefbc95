//! The SFTP server. It runs as a helper process of the user who logged in, on its standard streams.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Metadata, Permissions, ReadDir};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use berth_runtime::fd::Fd;
use bytes::Buf;
use nix::sys::time::TimeVal;
use russh_sftp::protocol::{
    self, Attrs, Data, FileAttributes, Handle, Name, OpenFlags, Packet, Status, StatusCode, Version,
};
use russh_sftp::server::StatusReply;
use tokio::sync::oneshot;

const MAX_READ: u32 = 255 << 10;

pub async fn serve() -> anyhow::Result<()> {
    let (input, output) = (Fd::new(nix::unistd::dup(io::stdin())?)?, Fd::new(nix::unistd::dup(io::stdout())?)?);
    let (_alive, ended) = oneshot::channel::<()>();
    let server = Server { files: HashMap::new(), folders: HashMap::new(), handles: 0, _alive };
    russh_sftp::server::run(tokio::io::join(input, output), server).await;
    let _ = ended.await;
    Ok(())
}

struct Server {
    files: HashMap<String, File>,
    folders: HashMap<String, ReadDir>,
    handles: u64,
    /// Dropped with the server, when the client's input ends.
    _alive: oneshot::Sender<()>,
}

struct Failure(StatusReply);

type Result<T = Status> = std::result::Result<T, Failure>;

impl From<Failure> for StatusReply {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

impl From<StatusCode> for Failure {
    fn from(code: StatusCode) -> Self {
        Self(StatusReply::new(code))
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        let code = match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => StatusCode::NoSuchFile,
            io::ErrorKind::PermissionDenied => StatusCode::PermissionDenied,
            _ => StatusCode::Failure,
        };
        Self(StatusReply::new(code).with_message(error.to_string()))
    }
}

fn done(id: u32, result: io::Result<()>) -> Result {
    result?;
    Ok(Status { id, status_code: StatusCode::Ok, error_message: "Success".into(), language_tag: "en".into() })
}

fn attributes(metadata: &Metadata) -> FileAttributes {
    FileAttributes { permissions: Some(metadata.mode()), ..metadata.into() }
}

fn name(id: u32, path: PathBuf) -> Name {
    Name { id, files: vec![protocol::File::dummy(path.to_string_lossy())] }
}

fn change(path: &str, wanted: FileAttributes) -> io::Result<()> {
    if let Some(size) = wanted.size {
        File::options().write(true).open(path)?.set_len(size)?;
    }
    if wanted.uid.is_some() {
        chown(path, wanted.uid, wanted.gid)?;
    }
    if let Some(mode) = wanted.permissions {
        fs::set_permissions(path, Permissions::from_mode(mode & 0o7777))?;
    }
    if let (Some(accessed), Some(modified)) = (wanted.atime, wanted.mtime) {
        nix::sys::stat::utimes(path, &TimeVal::new(accessed.into(), 0), &TimeVal::new(modified.into(), 0))?;
    }
    Ok(())
}

impl Server {
    fn file(&self, handle: &str) -> Result<&File> {
        self.files.get(handle).ok_or(StatusCode::Failure.into())
    }

    fn new_handle(&mut self) -> String {
        self.handles += 1;
        self.handles.to_string()
    }
}

impl russh_sftp::server::Handler for Server {
    type Error = Failure;

    fn unimplemented(&self) -> Failure {
        StatusCode::OpUnsupported.into()
    }

    async fn init(&mut self, _: u32, _: HashMap<String, String>) -> Result<Version> {
        let extensions = ["posix-rename", "hardlink", "fsync"].map(|name| (format!("{name}@openssh.com"), "1".into()));
        Ok(Version { extensions: extensions.into(), ..Version::new() })
    }

    async fn open(&mut self, id: u32, path: String, flags: OpenFlags, attributes: FileAttributes) -> Result<Handle> {
        let creation = [
            (OpenFlags::CREATE, libc::O_CREAT),
            (OpenFlags::TRUNCATE, libc::O_TRUNC),
            (OpenFlags::EXCLUDE, libc::O_EXCL),
        ];
        let file = File::options()
            .read(flags.contains(OpenFlags::READ))
            .write(flags.contains(OpenFlags::WRITE))
            .append(flags.contains(OpenFlags::APPEND))
            .custom_flags(creation.into_iter().filter(|(flag, _)| flags.contains(*flag)).map(|(_, bit)| bit).sum())
            .mode(attributes.permissions.unwrap_or(0o666))
            .open(path)?;
        let handle = self.new_handle();
        self.files.insert(handle.clone(), file);
        Ok(Handle { id, handle })
    }

    async fn close(&mut self, id: u32, handle: String) -> Result {
        self.files.remove(&handle);
        self.folders.remove(&handle);
        done(id, Ok(()))
    }

    async fn read(&mut self, id: u32, handle: String, offset: u64, len: u32) -> Result<Data> {
        let mut data = vec![0; len.min(MAX_READ) as usize];
        let count = self.file(&handle)?.read_at(&mut data, offset)?;
        data.truncate(count);
        if count == 0 { Err(StatusCode::Eof.into()) } else { Ok(Data { id, data }) }
    }

    async fn write(&mut self, id: u32, handle: String, offset: u64, data: Vec<u8>) -> Result {
        done(id, self.file(&handle)?.write_all_at(&data, offset))
    }

    async fn stat(&mut self, id: u32, path: String) -> Result<Attrs> {
        Ok(Attrs { id, attrs: attributes(&fs::metadata(path)?) })
    }

    async fn lstat(&mut self, id: u32, path: String) -> Result<Attrs> {
        Ok(Attrs { id, attrs: attributes(&fs::symlink_metadata(path)?) })
    }

    async fn fstat(&mut self, id: u32, handle: String) -> Result<Attrs> {
        Ok(Attrs { id, attrs: attributes(&self.file(&handle)?.metadata()?) })
    }

    async fn setstat(&mut self, id: u32, path: String, wanted: FileAttributes) -> Result {
        done(id, change(&path, wanted))
    }

    async fn fsetstat(&mut self, id: u32, handle: String, mut wanted: FileAttributes) -> Result {
        let file = self.file(&handle)?;
        wanted.size.take().map_or(Ok(()), |size| file.set_len(size))?;
        done(id, change(&format!("/proc/self/fd/{}", file.as_raw_fd()), wanted))
    }

    async fn opendir(&mut self, id: u32, path: String) -> Result<Handle> {
        let handle = self.new_handle();
        self.folders.insert(handle.clone(), fs::read_dir(path)?);
        Ok(Handle { id, handle })
    }

    async fn readdir(&mut self, id: u32, handle: String) -> Result<Name> {
        let entries = self.folders.get_mut(&handle).ok_or(StatusCode::Failure)?.flatten();
        let file = |entry: fs::DirEntry| {
            Some(protocol::File::new(entry.file_name().to_string_lossy(), attributes(&entry.metadata().ok()?)))
        };
        let files: Vec<_> = entries.filter_map(file).take(100).collect();
        if files.is_empty() { Err(StatusCode::Eof.into()) } else { Ok(Name { id, files }) }
    }

    async fn remove(&mut self, id: u32, path: String) -> Result {
        done(id, fs::remove_file(path))
    }

    async fn mkdir(&mut self, id: u32, path: String, attributes: FileAttributes) -> Result {
        done(id, DirBuilder::new().mode(attributes.permissions.unwrap_or(0o777)).create(path))
    }

    async fn rmdir(&mut self, id: u32, path: String) -> Result {
        done(id, fs::remove_dir(path))
    }

    /// The last name need not exist: clients ask about a file before they make it.
    async fn realpath(&mut self, id: u32, path: String) -> Result<Name> {
        let path = Path::new(".").join(path);
        let unborn = |error| {
            path.parent()
                .zip(path.file_name())
                .ok_or(error)
                .and_then(|(parent, name)| Ok(parent.canonicalize()?.join(name)))
        };
        Ok(name(id, path.canonicalize().or_else(unborn)?))
    }

    async fn rename(&mut self, id: u32, from: String, to: String) -> Result {
        done(id, if Path::new(&to).exists() { Err(io::ErrorKind::AlreadyExists.into()) } else { fs::rename(from, to) })
    }

    async fn readlink(&mut self, id: u32, path: String) -> Result<Name> {
        Ok(name(id, fs::read_link(path)?))
    }

    /// Clients follow OpenSSH, which has the two paths in the opposite order to the draft's.
    async fn symlink(&mut self, id: u32, target: String, link: String) -> Result {
        done(id, symlink(target, link))
    }

    async fn extended(&mut self, id: u32, request: String, data: Vec<u8>) -> Result<Packet> {
        let mut rest = &data[..];
        let mut text = || {
            let len = rest.try_get_u32().ok();
            let bytes = len.and_then(|len| rest.split_off(..len as usize));
            bytes.map(String::from_utf8_lossy).map(String::from).ok_or(StatusCode::BadMessage)
        };
        let result = match request.as_str() {
            "posix-rename@openssh.com" => fs::rename(text()?, text()?),
            "hardlink@openssh.com" => fs::hard_link(text()?, text()?),
            "fsync@openssh.com" => self.file(&text()?)?.sync_all(),
            _ => return Err(self.unimplemented()),
        };
        done(id, result).map(Packet::Status)
    }
}
