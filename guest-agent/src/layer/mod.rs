//! What a sandbox has changed against its image, as a list or as an OCI layer. It runs in a helper.

mod changes;
mod export;
mod views;

pub use changes::list;
pub use export::export;
pub use views::Views;
