//! What a sandbox has changed against its image: as a list, or as a new image.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use berth_image::{Base, Configuration, Image, Reference};
use berth_model::{Code, Error, Name, Result, Spec};
use berth_protocol::CopyJob;
use tracing::warn;

use crate::client::Client;
use crate::files::Access;
use crate::sandbox::Sandbox;

/// The most that a guest's list of changes may take.
const MAX_LIST: u64 = 512 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ChangeKind {
    Added,
    /// A folder also counts if anything in it has changed.
    Changed,
    Deleted,
}

#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileChange {
    pub kind: ChangeKind,
    pub path: PathBuf,
}

impl Client {
    /// Stores a sandbox's files and configuration as an image, with `instructions` from a Dockerfile on top.
    ///
    /// The processes of one that runs stand still meanwhile. `progress` gets the size of each piece that it sends.
    pub async fn commit(
        &self,
        name: &Name,
        image: &Reference,
        instructions: &[String],
        progress: impl Fn(usize),
    ) -> Result<Image> {
        let folder = self.home().sandbox(name);
        let spec = folder.spec()?;
        let mut configuration = self.configuration_of(&spec)?;
        configuration.change(instructions)?;
        let job = CopyJob::Layer { left_out: spec.options.injected() };
        let (store, image) = (self.images(), image.clone());
        let import = move |layer| {
            let base = Base { disk: &folder.image(), digest: &spec.image_disk };
            Ok(store.commit(&image, base, configuration, layer)?)
        };
        self.with_files(name, Access::Compare, async |sandbox: &Sandbox| sandbox.read_job(job, progress, import).await)
            .await
    }

    /// A folder comes before what is in it.
    pub async fn diff(&self, name: &Name) -> Result<Vec<FileChange>> {
        let job = CopyJob::Diff { left_out: self.home().sandbox(name).spec()?.options.injected() };
        self.with_files(name, Access::Compare, async |sandbox: &Sandbox| sandbox.read_job(job, |_| {}, parse).await)
            .await
    }

    /// Its image's, under its own options. As in Docker, its main process becomes the image's command.
    fn configuration_of(&self, spec: &Spec) -> Result<Configuration> {
        let mut configuration = match &spec.image_config {
            Some(json) => serde_json::from_str(json).map_err(std::io::Error::from)?,
            None => self.stored_configuration(spec)?,
        };
        let options = &spec.options;
        for (name, value) in &options.env {
            configuration.set_variable(name, value);
        }
        let config = &mut configuration.config;
        config.working_dir = options.workdir.clone();
        config.user = options.user.clone();
        if options.stop_signal != spec.image_defaults.as_ref().and_then(|defaults| defaults.stop_signal) {
            config.stop_signal = options.stop_signal.map(|signal| signal.to_string());
        }
        if let Some(main) = &options.main {
            config.entrypoint.take_if(|entrypoint| !main.argv.starts_with(entrypoint));
            config.cmd = Some(main.argv[config.entrypoint.as_ref().map_or(0, Vec::len)..].into());
        }
        Ok(configuration)
    }

    /// For a sandbox that an older berth has made.
    fn stored_configuration(&self, spec: &Spec) -> Result<Configuration> {
        let mut records = self.images().list()?;
        records.retain(|record| record.disk.to_string() == spec.image_disk);
        match records.iter().find(|record| record.name == spec.image).or(records.first()) {
            Some(record) => Ok(self.images().configuration(record)?),
            None => {
                warn!("{} has changed since, so its entrypoint and command are unknown; give them with -c", spec.image);
                Ok(Configuration::default())
            }
        }
    }
}

fn parse(list: impl Read) -> Result<Vec<FileChange>> {
    let mut bytes = Vec::new();
    if list.take(MAX_LIST).read_to_end(&mut bytes)? as u64 == MAX_LIST {
        return Err(Error::new(Code::LimitReached, "the list of changes exceeds the limit of 512 MiB"));
    }
    let change = |record: &[u8]| {
        let (kind, path) = match record {
            [b'A', path @ .., 0] => (ChangeKind::Added, path),
            [b'C', path @ .., 0] => (ChangeKind::Changed, path),
            [b'D', path @ .., 0] => (ChangeKind::Deleted, path),
            _ => return Err(Error::new(Code::ProtocolError, "the guest's list of changes cannot be understood")),
        };
        Ok(FileChange { kind, path: OsStr::from_bytes(path).into() })
    };
    bytes.split_inclusive(|byte| *byte == 0).map(change).collect()
}
