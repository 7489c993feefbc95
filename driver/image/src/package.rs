//! An image as the blobs that an archive or a registry takes.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use berth_model::text;
use berth_store::ImageDisk;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::configuration::Configuration;
use crate::digest::Digest;
use crate::erofs::Reader;
use crate::error::{Error, at};
use crate::export::write_layer;
use crate::stream::Hashed;
use crate::tree::Tree;

pub const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
const CONFIG_TYPE: &str = "application/vnd.oci.image.config.v1+json";
const LAYER_TYPE: &str = "application/vnd.oci.image.layer.v1.tar+gzip";

/// It is in a file with no name.
pub struct Blob {
    pub digest: Digest,
    pub size: u64,
    file: File,
}

impl Blob {
    fn of(document: &Value, scratch: &Path) -> io::Result<Self> {
        let text = document.to_string();
        let mut file = tempfile::tempfile_in(scratch)?;
        file.write_all(text.as_bytes())?;
        Ok(Self { digest: Digest::of(text.as_bytes()), size: text.len() as u64, file })
    }

    /// From its start. One reader can have it at a time.
    pub fn contents(&self) -> io::Result<&File> {
        (&self.file).rewind().map(|()| &self.file)
    }

    pub fn descriptor(&self, media_type: &str) -> Value {
        json!({ "mediaType": media_type, "digest": self.digest, "size": self.size })
    }
}

pub struct Package {
    pub layers: Vec<Blob>,
    pub config: Blob,
    pub manifest: Blob,
}

impl Package {
    /// `created` is in seconds since the epoch.
    pub fn of(disk: &Path, configuration: &Configuration, created: u64, scratch: &Path) -> Result<Self, Error> {
        let whole = ImageDisk::open(disk).map_err(at(disk))?;
        let mut before = Tree::default();
        let mut layers = Vec::new();
        let mut diff_ids = Vec::new();
        for file_count in 1..=whole.file_count() {
            let reader = whole.earlier(file_count).and_then(Reader::new).map_err(at(disk))?;
            let tree = reader.tree().map_err(at(disk))?;
            let (layer, diff_id) = compress(&reader, &before, &tree, scratch).map_err(Error::Write)?;
            layers.push(layer);
            diff_ids.push(diff_id);
            before = tree;
        }
        let config = Blob::of(&config_file(configuration, created, &diff_ids), scratch).map_err(Error::Write)?;
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": config.descriptor(CONFIG_TYPE),
            "layers": layers.iter().map(|layer| layer.descriptor(LAYER_TYPE)).collect::<Vec<_>>(),
        });
        Ok(Self { layers, config, manifest: Blob::of(&manifest, scratch).map_err(Error::Write)? })
    }
}

/// Also returns the digest of the uncompressed layer.
fn compress(disk: &Reader, before: &Tree, tree: &Tree, scratch: &Path) -> io::Result<(Blob, Digest)> {
    let file = tempfile::tempfile_in(scratch)?;
    let mut packed = Hashed::new(&file, true);
    let mut encoder = GzEncoder::new(&mut packed, Compression::new(3));
    let mut tar = Hashed::new(&mut encoder, true);
    write_layer(disk, before, tree, BufWriter::with_capacity(256 << 10, &mut tar))?.into_inner()?;
    let diff_id = tar.digest();
    encoder.finish()?;
    let (digest, diff_id) = packed.digest().zip(diff_id).expect("both digests were wanted");
    Ok((Blob { digest, size: file.metadata()?.len(), file }, diff_id))
}

fn config_file(configuration: &Configuration, created: u64, diff_ids: &[Digest]) -> Value {
    let mut config = json!(configuration);
    if let Some(fields) = config.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    let created = text::timestamp(SystemTime::UNIX_EPOCH + Duration::from_secs(created.min(u32::MAX.into())));
    json!({
        "created": created,
        "architecture": "amd64",
        "os": "linux",
        "config": config,
        "rootfs": { "type": "layers", "diff_ids": diff_ids },
        "history": vec![json!({ "created": created, "created_by": "berth" }); diff_ids.len()],
    })
}
