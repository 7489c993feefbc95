//! The layout of each stored record.
//!
//! These types are apart from the model's, so that a change to the model fails to compile here instead of changing
//! what is on disk. A field that is added needs a default, which is how older records are brought up to date, and
//! `format` says when it must be a feature too. States, kinds and reasons are stored by their JSON names.

pub mod event;
pub(crate) mod process;
pub(crate) mod secret;
pub(crate) mod snapshot;
pub(crate) mod spec;
pub(crate) mod status;

pub use snapshot::SnapshotDescription;
