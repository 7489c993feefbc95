//! OCI sources, the image store, and layers to disk. Everything here blocks.
//!
//! An image becomes one read-only EROFS disk, written straight from its layers' tar streams.

mod archive;
mod builtin;
mod engine;
mod erofs;
pub mod layers;
mod oci;
mod reference;
mod registry;
mod store;
mod stream;
mod tree;

use std::io;
use std::path::{Path, PathBuf};

pub use builtin::find_busybox;
pub use oci::{Config, Digest};
pub use reference::{Reference, Source};
pub use store::{Image, Options, Progress, Record, Silent, Store};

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
    #[error("the image has more than {} entries, or too much metadata", layers::MAX_ENTRIES)]
    TooManyEntries,
    #[error("image {0} is used by a sandbox or a snapshot; remove those first")]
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

fn at(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::File { path: path.to_owned(), source }
}

fn malformed(why: impl std::fmt::Display) -> Error {
    Error::Malformed(why.to_string())
}
