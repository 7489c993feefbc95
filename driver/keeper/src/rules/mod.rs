//! What a keeper decides, as state machines with no I/O and no clock.
//!
//! [`Generation`] joins three of them: the sandbox's lifecycle, its processes and its channels. Each of its methods
//! takes in something that has happened. What is to be done about it comes out as an [`Effect`] to store, a [`Step`]
//! for the machine, or an order for the agent. `tests/simulation` drives them through racing schedules.

mod channels;
mod effect;
mod expiry;
mod generation;
mod lifecycle;
mod outcome;
mod processes;
mod recordings;

pub use channels::{ChannelId, ChannelLimits, NewChannel};
pub use effect::Effect;
pub use generation::{Config, Generation, Presence};
pub use lifecycle::{Need, Operation, RequestId, Step, StopRequest};
pub use outcome::Outcome;
pub use processes::{ExecRequest, Plan, Response, Start};
pub use recordings::Recorded;
