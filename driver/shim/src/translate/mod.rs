//! Reads an OCI spec as berth's options, and refuses by name what a VM cannot give.

mod mounts;
mod namespaces;
mod options;
mod privileges;
mod refusal;
mod resources;
mod seccomp;

pub use namespaces::Shared;
pub use options::{BUNDLE_LABEL, IDENTITY_LABEL, exec, options, process};
pub use resources::{check_update, resources};
