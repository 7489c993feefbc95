//! What a keeper does for a container of a pod.

mod copies;
mod ports;
mod setup;

pub use copies::{Copies, take_back};
pub use ports::publish;
pub use setup::{enter, extras};
