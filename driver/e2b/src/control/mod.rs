//! The control API: sandboxes as wholes, and their snapshots.

mod create;
mod describe;
mod lifetime;
mod list;
mod metrics;
mod network;
mod page;
mod routes;
mod snapshots;
mod templates;

pub use routes::serve;
