//! The server. `routes` has what it does, `wire` what it says, and the rest is what every request passes through.

mod access;
mod apart;
mod caps;
mod connection;
mod error;
mod extract;
mod idempotency;
mod listen;
mod metrics;
mod openapi;
mod permits;
mod routes;
mod run;
mod state;
mod streams;
mod wire;

pub use run::serve;
