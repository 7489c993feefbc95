//! End-to-end tests through the real binary. `scripts/test` runs them as root, once for each engine.
//!
//! `BERTH_ENGINE` picks the engine, and `BERTH_SOAK` the long forms. Those in `kvm` fail without KVM.

mod api;
mod boot;
mod channels;
mod commits;
mod containerd;
mod damage;
mod debian;
mod docker;
mod e2b;
mod expiry;
mod faults;
mod formats;
mod gateway;
mod guide;
mod hardship;
mod harness;
mod honesty;
mod images;
mod init;
mod kvm;
mod layers;
mod lifecycle;
mod network;
mod output;
mod ports;
mod processes;
mod proxies;
mod registries;
mod released;
mod secrets;
mod sessions;
mod shares;
mod ssh;
mod stopped;
mod suspension;
mod system;
mod trees;
mod udp;
mod updates;
mod volumes;
mod workload;
