//! A sandbox's secrets and authorities, as far as the keeper has to do with them. `berth_secrets` is the helper.

mod helper;
mod intercept;
mod service;

pub use intercept::Interception;
pub use service::Secrets;
