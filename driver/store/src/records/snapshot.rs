//! A snapshot's `snapshot.json` and `names.json`.

use std::net::IpAddr;

use berth_model::Spec;
use serde::{Deserialize, Serialize};

use super::spec::SpecRecord;
use crate::format::Feature;

/// What a snapshot was taken of.
#[derive(Debug, Clone)]
pub struct SnapshotDescription {
    pub created_at: String,
    pub generation: u64,
    pub spec: Spec,
    /// It has no memory, and so no processes.
    pub disk_only: bool,
}

#[derive(Serialize, Deserialize)]
pub struct SnapshotRecord {
    created_at: String,
    generation: u64,
    spec: SpecRecord,
    /// [`Feature::DiskOnly`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    disk_only: bool,
}

impl SnapshotRecord {
    pub fn features(&self) -> Vec<Feature> {
        self.spec.features().into_iter().chain(self.disk_only.then_some(Feature::DiskOnly)).collect()
    }
}

#[derive(Serialize, Deserialize)]
pub struct NamesRecord {
    /// Oldest first.
    pub names: Vec<(IpAddr, String)>,
}

impl From<SnapshotDescription> for SnapshotRecord {
    fn from(SnapshotDescription { created_at, generation, spec, disk_only }: SnapshotDescription) -> Self {
        Self { created_at, generation, spec: spec.into(), disk_only }
    }
}

impl From<SnapshotRecord> for SnapshotDescription {
    fn from(SnapshotRecord { created_at, generation, spec, disk_only }: SnapshotRecord) -> Self {
        Self { created_at, generation, spec: spec.into(), disk_only }
    }
}
