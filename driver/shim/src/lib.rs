//! containerd's shim: each container is a berth sandbox, and one shim serves those of a pod.
//!
//! `actions` is what containerd runs, and `service` what it then calls. `translate` reads a container's OCI spec.

mod actions;
mod bundle;
mod cgroups;
mod container;
mod events;
mod failure;
mod process;
mod root;
mod service;
mod streams;
mod traces;
mod translate;

pub use actions::run;
