//! What every request shares.

use std::ops::Deref;
use std::sync::Arc;

use anyhow::{Context, Result};
use berth_client::Client;

use super::apart::Threads;
use super::caps::Admission;
use super::metrics::Metrics;
use crate::command::{ApiArgs, Permits};

#[derive(Clone)]
pub struct Api(Arc<Shared>);

pub struct Shared {
    pub client: Client,
    pub permits: Permits,
    pub admission: Admission,
    pub threads: Threads,
    pub metrics: Metrics,
}

impl Api {
    pub fn new(client: Client, arguments: &ApiArgs) -> Result<Self> {
        let mut permits = arguments.permits.clone();
        for folder in &mut permits.allow_share {
            *folder = folder.canonicalize().with_context(|| format!("--allow-share {}", folder.display()))?;
        }
        let admission = Admission::new(client.clone(), arguments.caps);
        Ok(Self(Arc::new(Shared {
            client,
            permits,
            admission,
            threads: Threads::default(),
            metrics: Metrics::default(),
        })))
    }
}

impl Deref for Api {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}
