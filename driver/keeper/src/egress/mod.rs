//! The host's side of a guest's outbound network. `berth_model::Policy` decides what is allowed.

mod connect;
mod dialer;
pub mod dns;
mod host;
mod names;
mod router;

pub(crate) use dialer::Egress;
pub(crate) use host::search_domains;
pub use host::system_resolvers;
pub(crate) use names::Names;
pub(crate) use router::Router;
