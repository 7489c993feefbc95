//! What a sandbox may reach, and by which way.

mod allowed;
mod policy;
mod proxy;
mod ranges;
mod rule;
mod secret;

pub use allowed::{Network, Verdict};
pub use policy::Policy;
pub use proxy::{Login, Proxy, ProxyKind};
pub use ranges::is_public;
pub use rule::Rule;
pub use secret::{MAX_PLACEHOLDER, MAX_SECRETS, Secret, SecretValue};
