//! Finds, launches and calls keepers. Every front is built on this crate, and reaches the model through it.
//!
//! [`Client`] is the way in. A [`Sandbox`] is a handle to one generation, and a [`Process`] a channel to one process.

mod blocking;
mod client;
mod commit;
mod connection;
mod copy;
mod events;
mod feed;
mod files;
mod guest_files;
mod helper;
mod host;
mod input;
mod keeper;
pub mod kernel;
mod launch;
mod lease;
mod process;
mod sandbox;
pub mod secrets;
mod settings;
mod snapshot;
mod spec;
pub mod ssh;
mod stop;
mod suspend;
mod trees;
mod tunnel;
mod update;
mod usage;
pub mod user_input;
mod volumes;

pub use berth_image as image;
pub use berth_model::*;
pub use berth_protocol::{
    FileEntry, FileEvent, FileKind, FileReport, HEADER_LEN, MAX_DATA, PerStream, SESSION_VARIABLE, UserAttributes,
    accounts,
};
pub use berth_store::output::Times;
pub use berth_store::{AtomicWrite, Notes, packaged_mke2fs, random, receipts};
pub use client::{Client, Creation, Pull};
pub use commit::{ChangeKind, FileChange};
pub use events::Events;
pub use guest_files::{FileStream, Files};
pub use host::{Abilities, Host, resolve_engine};
pub use input::{Input, Remote};
pub use lease::check_lease;
pub use process::{Exec, Output, Process, Streams};
pub use sandbox::{Forward, Sandbox};
pub use settings::Settings;
pub use snapshot::Adjust;
pub use spec::check_options;
pub use trees::TaskInfo;
pub use tunnel::Tunnel;
pub use usage::{Usage, UsageKind};
pub use volumes::{DEFAULT_VOLUME_SIZE, VolumeInfo};
