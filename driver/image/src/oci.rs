//! The documents of the OCI image specification, as far as berth reads them.

use std::collections::HashMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::configuration::Configuration;
use crate::digest::Digest;
use crate::error::{Error, check_digest, malformed};

/// The most that a manifest, an index or a configuration may take.
pub const MAX_DOCUMENT: u64 = 8 << 20;
/// How many are looked at in the search for one image.
const MAX_MANIFESTS: usize = 64;
const MAX_LAYERS: usize = 1000;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: String,
}

impl Platform {
    fn is_ours(&self) -> bool {
        matches!(self.os.as_str(), "linux" | "") && matches!(self.architecture.as_str(), "amd64" | "")
    }

    fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }
}

#[derive(Debug, Clone, Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    #[serde(default)]
    pub annotations: HashMap<String, String>,
}

/// An index, or an image's manifest.
#[derive(Debug, Deserialize)]
pub struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

impl Manifest {
    pub fn index(entries: Vec<Descriptor>) -> Self {
        Self { manifests: Some(entries), config: None, layers: None }
    }
}

#[derive(Debug, Default, Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<Digest>>,
}

#[derive(Debug, Deserialize)]
struct ConfigFile {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Configuration>,
    #[serde(default)]
    rootfs: RootFs,
}

#[derive(Debug, Clone)]
pub struct Layer {
    pub digest: Digest,
    pub size: u64,
    /// Set where a `docker save` archive names it by a path, and `digest` is that of its uncompressed bytes.
    pub path: Option<String>,
}

/// An image that is known, though its layers are not yet read.
#[derive(Debug)]
pub struct Plan {
    /// The digest of its configuration.
    pub id: Digest,
    pub config: Configuration,
    pub layers: Vec<Layer>,
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(bytes).map_err(malformed)
}

impl Plan {
    /// `layers` gets the digests of the uncompressed layers.
    pub fn new(config: &[u8], layers: impl FnOnce(Vec<Digest>) -> Vec<Layer>) -> Result<Self, Error> {
        let file: ConfigFile = parse(config)?;
        if !file.platform.is_ours() {
            return Err(Error::Platform(file.platform.name()));
        }
        let diff_ids = file.rootfs.diff_ids.unwrap_or_default();
        let (expected, layers) = (diff_ids.len(), layers(diff_ids));
        if layers.len() > MAX_LAYERS || layers.len() != expected {
            return Err(malformed(format!(
                "it has {} layers and its configuration lists {expected}; at most {MAX_LAYERS} are read",
                layers.len()
            )));
        }
        Ok(Self { id: Digest::of(config), config: file.config.unwrap_or_default(), layers })
    }

    /// Follows indexes down to this platform's image. `fetch` is told whether it is asked for a manifest.
    pub fn resolve(manifest: Manifest, fetch: impl Fn(&Digest, bool) -> Result<Vec<u8>, Error>) -> Result<Self, Error> {
        let checked = |digest: &Digest, is_manifest| {
            fetch(digest, is_manifest).and_then(|bytes| check_digest(digest, &Digest::of(&bytes)).map(|()| bytes))
        };
        Self::search(manifest, &checked, &mut { MAX_MANIFESTS })
    }

    fn search(
        manifest: Manifest,
        fetch: &impl Fn(&Digest, bool) -> Result<Vec<u8>, Error>,
        manifests_left: &mut usize,
    ) -> Result<Self, Error> {
        let Some(entries) = manifest.manifests else {
            let config =
                manifest.config.ok_or_else(|| malformed("its manifest has no configuration (schema 1 is not read)"))?;
            let layer = |layer: Descriptor| Layer { digest: layer.digest, size: layer.size, path: None };
            return Self::new(&fetch(&config.digest, false)?, |_| {
                manifest.layers.into_iter().flatten().map(layer).collect()
            });
        };
        let mut failure = Error::Platform(platforms(&entries));
        for entry in candidates(&entries) {
            *manifests_left = manifests_left.checked_sub(1).ok_or_else(|| malformed("it has too many indexes"))?;
            match Self::search(parse(&fetch(&entry.digest, true)?)?, fetch, manifests_left) {
                // Only its configuration tells what an entry with no platform is. It may be no image at all.
                Err(other @ (Error::Platform(_) | Error::Malformed(_))) if entry.platform.is_none() => failure = other,
                plan => return plan,
            }
        }
        Err(failure)
    }

    /// Names the disk: images with the same layers share one.
    pub fn disk(&self) -> Digest {
        Digest::of(self.layers.iter().map(|layer| layer.digest.hex()).collect::<String>().as_bytes())
    }
}

/// The entries that may be ours, best first. The plainest variant runs everywhere.
fn candidates(entries: &[Descriptor]) -> Vec<&Descriptor> {
    let mut ours: Vec<_> =
        entries.iter().filter(|entry| entry.platform.as_ref().is_none_or(Platform::is_ours)).collect();
    ours.sort_by_key(|entry| (entry.platform.is_none(), entry.platform.as_ref().map(|platform| &platform.variant)));
    ours
}

fn platforms(entries: &[Descriptor]) -> String {
    let names = entries.iter().filter_map(|entry| entry.platform.as_ref()).map(Platform::name);
    // That is the platform of an attestation.
    names.filter(|name| name != "unknown/unknown").take(16).collect::<Vec<_>>().join(", ")
}
