//! OCI sources, the image store, and layers to disk. Everything here blocks.
//!
//! An image becomes one read-only EROFS disk, written straight from its layers' tar streams.

mod archive;
mod builtin;
mod configuration;
mod digest;
mod engine;
mod erofs;
mod error;
mod export;
pub mod layers;
mod oci;
mod options;
mod package;
mod reference;
mod registry;
mod store;
mod stream;
mod tls;
mod tree;

pub use builtin::find_busybox;
pub use configuration::{Config, Configuration};
pub use digest::Digest;
pub use error::Error;
pub use options::{Options, Progress, Silent};
pub use reference::{Reference, Source};
pub use registry::Mirror;
#[doc(hidden)]
pub use store::Base;
pub use store::{Image, Record, Store, disk_is_whole};
#[doc(hidden)]
pub use stream::decompressed;
