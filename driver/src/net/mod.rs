//! The host's side of a guest's outbound network: what is allowed, and how names are resolved.

pub mod dns;
pub mod policy;
