//! Where a sandbox's secrets rest: their values, which nothing copies, and the key of its authority.

use std::path::PathBuf;

use berth_model::{Result, Secret, at};

use super::folder::SandboxFolder;
use crate::atomic::AtomicWrite;
use crate::records::secret::{ValueRecord, ValuesRecord};
use crate::{files, format};

impl SandboxFolder {
    fn values_file(&self) -> PathBuf {
        self.path().join("secrets.json")
    }

    /// In PKCS #8.
    pub fn authority_key(&self) -> PathBuf {
        self.path().join("authority.key")
    }

    /// Gives each secret that has no value the one that is stored for its name and hosts, if any.
    pub fn fill_secrets(&self, secrets: &mut [Secret]) -> Result {
        if secrets.iter().all(|secret| !secret.value.is_empty()) {
            return Ok(());
        }
        let stored: ValuesRecord = format::read(&self.values_file())?.unwrap_or_default();
        for ValueRecord { name, hosts, value } in stored.secrets {
            let is_due = |secret: &&mut Secret| secret.value.is_empty() && secret.name == name && secret.hosts == hosts;
            if let Some(secret) = secrets.iter_mut().find(is_due) {
                secret.value = value;
            }
        }
        Ok(())
    }

    /// Stores the values that these have, and forgets those of any other secret.
    pub(super) fn store_secrets(&self, secrets: &[Secret], synced: bool) -> Result {
        let path = self.values_file();
        if secrets.is_empty() {
            return files::remove(&path);
        }
        let mut secrets = secrets.to_vec();
        self.fill_secrets(&mut secrets)?;
        let record = |Secret { name, hosts, value, .. }| ValueRecord { name, hosts, value };
        let values = ValuesRecord { secrets: secrets.into_iter().map(record).collect() };
        let line = format::encode(&values, Vec::new()).map_err(at(&path))?;
        AtomicWrite::to(&path).synced(synced).write(&line).map_err(at(&path))
    }
}
