//! Why an image cannot be had.

use std::io;
use std::path::{Path, PathBuf};

use berth_model::Code;

use crate::digest::Digest;

pub const MAX_ENTRIES: usize = 4_000_000;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is no valid image name: {1}")]
    Name(String, &'static str),
    #[error("there is no image {0} here; `berth images` lists them")]
    NotStored(String),
    #[error("{0} was not found; check its name and tag")]
    NotFound(String),
    #[error("the file holds these images: {0}; name one after the path, as in oci:DIR:NAME")]
    Ambiguous(String),
    #[error("{0} refused the login; log in with `docker login {0}` or `podman login {0}`, or check the image's name")]
    Login(String),
    #[error("cannot reach {0}: {1}")]
    Unreachable(String, String),
    #[error("the image is for {0}, and berth runs linux/amd64; choose a tag built for that")]
    Platform(String),
    #[error("content does not match its digest {0}; it is damaged or was changed, so fetch it again")]
    Digest(Digest),
    #[error("the image is malformed: {0}")]
    Malformed(String),
    #[error("a layer is damaged or cut short ({0}); fetch the image again")]
    Layer(io::Error),
    #[error("the image unpacks to more than {0} bytes; raise `max_image_size` if you trust it")]
    TooLarge(u64),
    #[error("the image has more than {} entries, or too much metadata", MAX_ENTRIES)]
    TooManyEntries,
    #[error(
        "image {0} is used by a sandbox or a snapshot; remove those first; `berth ps --filter ancestor={0} -a` lists the sandboxes"
    )]
    InUse(String),
    #[error("the import was cancelled")]
    Cancelled,
    #[error("the builtin image needs a static busybox; install busybox-static, or name one in BERTH_BUSYBOX")]
    NoBusybox,
    #[error("{} has format {found}, which is newer than this berth; upgrade berth", path.display())]
    Format { path: PathBuf, found: u32 },
    #[error("cannot write the image: {0}; make room under BERTH_HOME, for example with `berth prune`")]
    Write(io::Error),
    #[error("{}: {source}", path.display())]
    File { path: PathBuf, source: io::Error },
}

pub(crate) fn at(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::File { path: path.to_owned(), source }
}

pub(crate) fn malformed(why: impl std::fmt::Display) -> Error {
    Error::Malformed(why.to_string())
}

impl From<Error> for berth_model::Error {
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::Name(..) | Error::Ambiguous(_) => Code::InvalidArgument,
            Error::NotStored(_) | Error::NotFound(_) => Code::NoSuchImage,
            Error::Login(_) => Code::LoginRefused,
            Error::Unreachable(..) => Code::RegistryUnreachable,
            Error::Platform(_) => Code::WrongPlatform,
            Error::Digest(_) | Error::Malformed(_) | Error::Layer(_) => Code::InvalidImage,
            Error::TooLarge(_) | Error::TooManyEntries => Code::LimitReached,
            Error::InUse(_) => Code::ImageInUse,
            Error::Cancelled => Code::Cancelled,
            Error::NoBusybox => Code::MissingProgram,
            Error::Format { .. } => Code::NewerFormat,
            Error::Write(cause)
                if matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) =>
            {
                Code::NoSpace
            }
            Error::Write(_) | Error::File { .. } => Code::FileError,
        };
        Self::part(code, error)
    }
}

pub(crate) fn check_digest(expected: &Digest, actual: &Digest) -> Result<(), Error> {
    if expected == actual { Ok(()) } else { Err(Error::Digest(expected.clone())) }
}
