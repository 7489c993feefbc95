//! The client, behind the operator's limits.

use anyhow::{Context, Result};
use berth_client::Client;

use crate::caps::{Admission, Caps};
use crate::permits::Permits;
use crate::threads::Threads;

/// A server has one for all its fronts, so that its caps hold across them.
pub struct Gate {
    pub client: Client,
    pub permits: Permits,
    pub admission: Admission,
    pub threads: Threads,
}

impl Gate {
    pub fn new(client: Client, caps: Caps, mut permits: Permits) -> Result<Self> {
        for folder in &mut permits.allow_share {
            *folder = folder.canonicalize().with_context(|| format!("--allow-share {}", folder.display()))?;
        }
        Ok(Self { admission: Admission::new(client.clone(), caps), client, permits, threads: Threads::default() })
    }
}
