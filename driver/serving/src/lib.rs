//! What the fronts of `berth api` have in common: the operator's key, caps and permits, and threads for slow work.

mod caps;
mod gate;
mod key;
mod permits;
mod threads;

pub use caps::{Admission, Caps, Census, Place, census, total};
pub use gate::Gate;
pub use key::{KEY_VARIABLE, Key, is_same_secret};
pub use permits::Permits;
pub use threads::Threads;
