//! All that is under berth's home: its folders, their locks, and the formats of their files.
//!
//! [`Home`] is the way in. Every file is private to the user, and either whole or absent. Everything here blocks.

mod atomic;
mod expired;
mod ext4;
pub mod files;
mod format;
mod home;
mod image_disk;
mod ledger_file;
mod notes;
pub mod output;
pub mod random;
pub mod receipts;
pub mod records;
mod reserve;
mod rotating;
mod sandbox;
mod snapshots;
mod sparse;
mod ssh;
mod staging;
mod templates;
mod unfinished;
mod volumes;

pub use atomic::AtomicWrite;
pub use ext4::{make_file_system, packaged_mke2fs};
pub use home::Home;
pub use image_disk::{Extent, ImageDisk, LayerHeader};
pub use ledger_file::LedgerFile;
pub use notes::Notes;
pub use reserve::Reserve;
pub use rotating::RotatingFile;
pub use sandbox::{SandboxFolder, SocketPath};
pub use snapshots::{SavedMachine, Snapshots};
pub use sparse::copy_sparse;
pub use ssh::{HOST_SUFFIX, SshKeys};
pub use staging::Staging;
pub use templates::{CacheEntry, Templates};
pub use unfinished::Unfinished;
pub use volumes::{Mounter, VolumeFolder, Volumes};
