//! The helper that puts a sandbox's secrets into its requests.
//!
//! It is a process of its own, because it parses the guest's TLS and HTTP. It can open nothing: the keeper decides,
//! dials, and hands it the sockets for each [`Job`].

mod exchange;
mod greeting;
mod http;
mod job;
mod lookout;
mod masked;
mod process;
mod replace;
mod system;
mod tls;
mod upload;

pub use berth_tls::Authority;
pub use exchange::Exchange;
pub use greeting::{Greeting, GreetingReader};
pub use http::{Version, proxy};
pub use job::{ARGUMENT, Config, Job, Outcome, Report, Target, receive, send};
pub use lookout::Lookout;
pub use process::main;
pub use system::system_authorities;
