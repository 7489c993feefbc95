//! Gives a failure its code, its cause and its remedy.

use std::io::{self, ErrorKind};

use berth_protocol::{Code, Refusal};
use berth_runtime::copy::CopyError;

pub fn not_a_file(path: &std::path::Path) -> anyhow::Error {
    let what = if path.is_dir() { "a folder" } else { "no regular file" };
    Refusal::new(Code::WrongFileType, format!("{} is {what}; name a file", path.display())).into()
}

/// As the host reads it.
pub fn describe(path: &str, error: &anyhow::Error) -> String {
    if let Some(refusal) = error.downcast_ref::<Refusal>() {
        return format!("{} {refusal}", refusal.code());
    }
    let kind = match error.downcast_ref() {
        Some(CopyError::File { source, .. }) => Some(source.kind()),
        _ => error.chain().find_map(|cause| cause.downcast_ref()).map(io::Error::kind),
    };
    let (code, remedy) = match kind.unwrap_or(ErrorKind::Other) {
        ErrorKind::NotFound => (Code::NoSuchFile, "check the path"),
        ErrorKind::NotADirectory => (Code::WrongFileType, "check that it is a folder where the path has one"),
        ErrorKind::IsADirectory | ErrorKind::AlreadyExists => {
            (Code::WrongFileType, "remove what is in the way, or name another path")
        }
        ErrorKind::DirectoryNotEmpty => (Code::FolderNotEmpty, "remove it recursively"),
        ErrorKind::PermissionDenied => (Code::FileDenied, "do it as another user"),
        ErrorKind::ReadOnlyFilesystem | ErrorKind::ResourceBusy => (Code::FileDenied, "name another path"),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            (Code::GuestFull, "remove some files, or use a larger disk")
        }
        ErrorKind::CrossesDevices => (Code::Unsupported, "run mv, which copies"),
        ErrorKind::InvalidInput | ErrorKind::InvalidFilename => (Code::InvalidArgument, "check the path"),
        _ => (Code::CopyFailed, "check the path and what was sent"),
    };
    format!("{code} {path}: {error:#}; {remedy}")
}
