//! The server. `tools` has what an agent can call, and `fleet` the sandboxes that it can reach.

mod excerpt;
mod fleet;
mod requests;
mod run;
mod text_files;
mod tools;

pub use fleet::Recipe;
pub use run::serve;
