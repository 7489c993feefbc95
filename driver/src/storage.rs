//! Named volumes, and what all that berth stores takes.

use berth_client::{Usage, VolumeInfo};

use crate::error::Result;
use crate::home::Berth;
use crate::released::name::Name;

impl Berth {
    /// The default size is 10 GiB. One that is there stays as it is, which is an error only if it has another size.
    pub async fn create_volume(&self, name: &Name, size: Option<u64>) -> Result {
        Ok(self.client.create_volume(&name.0, size).await?)
    }

    pub fn volume(&self, name: &Name) -> Result<VolumeInfo> {
        Ok(self.client.volume(&name.0)?)
    }

    pub fn volumes(&self) -> Result<Vec<VolumeInfo>> {
        Ok(self.client.volumes()?)
    }

    /// It refuses one that any sandbox has among its mounts.
    pub fn remove_volume(&self, name: &Name) -> Result {
        Ok(self.client.remove_volume(&name.0)?)
    }

    /// Removes each that no sandbox has among its mounts, and returns their names.
    pub fn prune_volumes(&self) -> Result<Vec<Name>> {
        Ok(self.client.prune_volumes()?.into_iter().map(Name).collect())
    }

    /// Every file under berth's home and in its cache is counted, and once only.
    pub fn usage(&self) -> Result<Vec<Usage>> {
        Ok(self.client.usage()?)
    }
}
