//! A sandbox's files, whether or not it runs. One that does not is booted for this without any of its processes.

use std::io::{Read, Write};
use std::path::Path;

use berth_client::FileChange;
use berth_image::{Image, Reference};

use crate::error::Result;
use crate::home::Berth;
use crate::released::name::Name;

impl Berth {
    /// Stores a sandbox's files and configuration as an image, with a Dockerfile's `instructions` on top, such as
    /// `ENV A=b`. The processes of one that runs stand still meanwhile.
    pub async fn commit(&self, name: &Name, image: &Reference, instructions: &[&str]) -> Result<Image> {
        let instructions: Vec<_> = instructions.iter().map(|line| line.to_string()).collect();
        Ok(self.client.commit(&name.0, image, &instructions, |_| {}).await?)
    }

    /// What a sandbox has changed against its image. A folder comes before what is in it.
    pub async fn diff(&self, name: &Name) -> Result<Vec<FileChange>> {
        Ok(self.client.diff(&name.0).await?)
    }

    /// Copies by the rules of `docker cp`. `owner` is `USER[:GROUP]`, and root by default.
    pub async fn copy_in(&self, name: &Name, source: &Path, destination: &Path, owner: Option<&str>) -> Result {
        Ok(self.client.copy_in(&name.0, source, destination, owner, |_| {}).await?)
    }

    /// Writes nothing outside `destination`, whatever the guest sends.
    pub async fn copy_out(&self, name: &Name, source: &Path, destination: &Path) -> Result {
        Ok(self.client.copy_out(&name.0, source, destination, |_| {}).await?)
    }

    /// Unpacks a tar archive, which may be compressed, in a folder. Without `owner`, files have the archive's.
    pub async fn unpack_archive(
        &self,
        name: &Name,
        archive: impl Read + Send + 'static,
        folder: &Path,
        owner: Option<&str>,
    ) -> Result {
        Ok(self.client.unpack_archive(&name.0, archive, folder, owner, |_| {}).await?)
    }

    /// Writes a file or a folder as a tar archive. That is as the guest has made it, and unchecked.
    pub async fn pack_archive(&self, name: &Name, source: &Path, archive: impl Write + Send + 'static) -> Result {
        Ok(self.client.pack_archive(&name.0, source, archive, |_| {}).await?)
    }
}
