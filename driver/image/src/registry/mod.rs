//! Pulls and pushes by the OCI distribution specification.

mod credentials;
mod http;
mod login;
mod mirror;
mod proxy;
mod pull;
mod push;
mod transport;

pub use mirror::Mirror;
pub use pull::Registry;
