//! The one form of a refusal.

use std::fmt::Display;

/// `what` is named as a manifest has it.
pub fn refuse(what: impl Display) -> anyhow::Error {
    anyhow::anyhow!("a berth VM cannot have {what}; leave that out, or use another runtime class")
}
