//! E2B's protocol, as a second front on the port of `berth api`. `docs/e2b.md` describes it.
//!
//! `control` is E2B's control API. `envd` answers for the daemon that E2B has in each guest, `interpreter` for its code
//! interpreter, and `preview` for its proxy. All that is known of a sandbox is in its labels, so the server may die.

mod account;
mod certificates;
mod control;
mod dispatch;
mod domain;
mod envd;
mod error;
mod facts;
mod front;
mod hosted;
mod interpreter;
mod preview;
mod request;
mod scripts;
mod turns;
mod watchers;

pub use dispatch::join;
pub use front::Front;
