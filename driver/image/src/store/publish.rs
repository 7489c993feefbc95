//! Gives stored images to others: as an archive, or to a registry.

use std::collections::HashSet;
use std::io::{self, Read, Write};

use berth_runtime::layer::{Attributes, Kind, LayerWriter};
use serde_json::{Value, json};

use super::Store;
use crate::digest::Digest;
use crate::error::{Error, at};
use crate::options::Progress;
use crate::package::{Blob, MANIFEST_TYPE, Package};
use crate::reference::{Reference, Source};
use crate::registry::Registry;

impl Store {
    /// Also returns the name that others can know it by, if it has one.
    fn package(&self, name: &str) -> Result<(Package, Option<Reference>), Error> {
        let file = self.lookup(name)?;
        let disk = self.disk_path(&file.record.disk);
        let package = Package::of(&disk, &file.configuration(), file.record.stored_at, &self.scratch()?)?;
        let reference = match file.record.name.parse() {
            Ok(Source::Named(reference) | Source::Engine(reference)) => Some(reference),
            Ok(Source::Builtin) => Some("builtin".parse()?),
            Ok(Source::Local { .. }) | Err(_) => None,
        };
        Ok((package, reference.filter(|reference| reference.digest.is_none())))
    }

    /// Writes one tar archive that is both an OCI layout and what `docker save` makes.
    ///
    /// The layers are made anew from each image's disk, and so have other digests than those that it came with.
    pub fn save(&self, names: &[String], sink: impl Write) -> Result<(), Error> {
        let packages = names.iter().map(|name| self.package(name)).collect::<Result<Vec<_>, _>>()?;
        write_archive(&packages, sink).map_err(at("the archive".as_ref()))
    }

    /// Sends a stored image to the registry that its name begins with. Returns the digest of its manifest there.
    pub fn push(&self, name: &Reference, progress: &dyn Progress) -> Result<Digest, Error> {
        if name.digest.is_some() {
            return Err(Error::Name(name.to_string(), "a push makes a new digest, so give the image a tag"));
        }
        self.lookup(&name.to_string())?;
        let registry = Registry::for_push(name, &self.options)?;
        let (package, _) = self.package(&name.to_string())?;
        for blob in package.layers.iter().chain([&package.config]) {
            if progress.cancelled() {
                return Err(Error::Cancelled);
            }
            progress.layer("Pushing", &blob.digest, 0, blob.size);
            registry.upload(blob)?;
            progress.layer("Pushing", &blob.digest, blob.size, blob.size);
        }
        registry.put_manifest(&package.manifest)?;
        Ok(package.manifest.digest)
    }
}

fn blob_path(blob: &Blob) -> String {
    format!("blobs/sha256/{}", blob.digest.hex())
}

fn write_archive(packages: &[(Package, Option<Reference>)], sink: impl Write) -> io::Result<()> {
    let mut archive = LayerWriter::new(io::BufWriter::with_capacity(256 << 10, sink));
    for folder in ["blobs", "blobs/sha256"] {
        archive.add(folder.as_bytes(), &Attributes { mode: 0o755, ..Attributes::default() }, Kind::Folder)?;
    }
    let mut add = |path: &str, size, contents: &mut dyn Read| {
        archive.add_file(path.as_bytes(), &Attributes { mode: 0o644, ..Attributes::default() }, size, contents)
    };
    let mut written = HashSet::new();
    for (package, _) in packages {
        for blob in package.layers.iter().chain([&package.config, &package.manifest]) {
            if written.insert(&blob.digest) {
                add(&blob_path(blob), blob.size, &mut blob.contents()?)?;
            }
        }
    }
    let entries = |entry: fn(&Package, Option<&Reference>) -> Value| -> Value {
        packages.iter().map(|(package, name)| entry(package, name.as_ref())).collect()
    };
    for (path, document) in [
        ("oci-layout", json!({ "imageLayoutVersion": "1.0.0" })),
        ("index.json", json!({ "schemaVersion": 2, "manifests": entries(index_entry) })),
        ("manifest.json", entries(docker_entry)),
    ] {
        let text = document.to_string();
        add(path, text.len() as u64, &mut text.as_bytes())?;
    }
    archive.finish().map(drop)
}

fn index_entry(package: &Package, name: Option<&Reference>) -> Value {
    let mut entry = package.manifest.descriptor(MANIFEST_TYPE);
    if let Some(Reference { registry, repository, tag, .. }) = name {
        entry["annotations"] = json!({
            "io.containerd.image.name": format!("{registry}/{repository}:{tag}"),
            "org.opencontainers.image.ref.name": tag,
        });
    }
    entry
}

fn docker_entry(package: &Package, name: Option<&Reference>) -> Value {
    json!({
        "Config": blob_path(&package.config),
        "RepoTags": name.map(|name| [name.to_string()]),
        "Layers": package.layers.iter().map(blob_path).collect::<Vec<_>>(),
    })
}
