//! The server. `routes` has what it does, `wire` what it says, and the rest is what every request passes through.

mod access;

mod connection;
mod error;
mod extract;
mod idempotency;
mod listen;
mod metrics;
mod openapi;

mod routes;
mod run;
mod state;
mod streams;
mod wire;

pub use listen::{Port, SecondFront};
pub use run::{Server, print_document};
