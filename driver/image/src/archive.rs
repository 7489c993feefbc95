//! Images in files: OCI layouts, OCI archives, and `docker save` archives old and new.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::digest::Digest;
use crate::error::{Error, at, malformed};
use crate::oci::{Layer, MAX_DOCUMENT, Manifest, Plan, parse};
use crate::reference::Reference;
use crate::stream::{MAGIC_LEN, compression, decompressed};
use crate::tree::names;

/// An image with its names. One that is unusable is an error only if it is picked.
pub type Member = (Vec<String>, Result<Plan, Error>);

pub enum Archive {
    Folder(PathBuf),
    /// With each member's offset and size.
    Tar(File, HashMap<String, (u64, u64)>),
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

fn tidy(path: &[u8]) -> String {
    String::from_utf8_lossy(&names(path).join(&b'/')).into()
}

impl Archive {
    /// A compressed archive, or a pipe, is first copied to an unnamed file in `scratch`.
    pub fn open(path: &Path, scratch: &Path, max_bytes: u64) -> Result<Self, Error> {
        if path.is_dir() {
            return Ok(Self::Folder(path.into()));
        }
        let (file, mut start) = (File::open(path).map_err(at(path))?, [0; MAGIC_LEN]);
        if file.read_exact_at(&mut start, 0).is_ok() && compression(&start).is_none() {
            Self::index(file)
        } else {
            Self::spool(file, scratch, max_bytes)
        }
    }

    pub fn spool(source: impl Read + Send, scratch: &Path, max_bytes: u64) -> Result<Self, Error> {
        let mut copy = tempfile::tempfile_in(scratch).map_err(Error::Write)?;
        match io::copy(&mut decompressed(source).map_err(Error::Layer)?.take(max_bytes), &mut copy) {
            Ok(count) if count == max_bytes => Err(Error::TooLarge(max_bytes)),
            Ok(_) => copy.rewind().map_err(Error::Write).and_then(|()| Self::index(copy)),
            Err(error) if error.kind() == io::ErrorKind::StorageFull => Err(Error::Write(error)),
            Err(error) => Err(Error::Layer(error)),
        }
    }

    fn index(file: File) -> Result<Self, Error> {
        let (mut members, mut links) = (HashMap::new(), Vec::new());
        let unreadable = |_| malformed("the file is no whole tar archive; make it with `docker save` or `skopeo copy`");
        // Raw entries hold no extension in memory, and the names that matter here are short.
        for entry in tar::Archive::new(&file).entries_with_seek().map_err(unreadable)?.raw(true).take(100_000) {
            let entry = entry.map_err(unreadable)?;
            let name = tidy(&entry.path_bytes());
            match entry.link_name_bytes() {
                Some(target) if entry.header().entry_type().is_symlink() => {
                    links.push((tidy(&[name.as_bytes(), b"/../", &target].concat()), name))
                }
                Some(target) => links.push((tidy(&target), name)),
                None => _ = members.insert(name, (entry.raw_file_position(), entry.size())),
            }
        }
        for (target, name) in links {
            members.get(&target).copied().map(|place| members.insert(name, place));
        }
        Ok(Self::Tar(file, members))
    }

    /// One member of a tar archive can be read at a time.
    fn member(&self, name: &str) -> Result<io::Take<File>, Error> {
        let name = tidy(name.as_bytes());
        let missing = || malformed(format!("it lacks {name:?}"));
        match self {
            Self::Folder(folder) => match File::open(folder.join(&name)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Err(missing()),
                file => file
                    .and_then(|file| file.metadata().map(|found| file.take(found.len())))
                    .map_err(at(&folder.join(&name))),
            },
            Self::Tar(file, members) => {
                let &(offset, size) = members.get(&name).ok_or_else(missing)?;
                let mut file = file.try_clone().map_err(Error::Layer)?;
                file.seek(io::SeekFrom::Start(offset)).map_err(Error::Layer)?;
                Ok(file.take(size))
            }
        }
    }

    fn document(&self, name: &str) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        self.member(name)?.take(MAX_DOCUMENT).read_to_end(&mut bytes).map_err(Error::Layer)?;
        Ok(bytes)
    }

    pub fn layer(&self, layer: &Layer) -> Result<io::Take<File>, Error> {
        self.member(&layer.path.clone().unwrap_or_else(|| blob(&layer.digest)))
    }

    /// Every image in it, with the names that it has there.
    pub fn images(&self) -> Result<Vec<Member>, Error> {
        if let Ok(bytes) = self.document("manifest.json") {
            let image = |saved: Saved| {
                let layer = |(path, digest): (String, Digest)| Layer {
                    digest,
                    size: self.member(&path).map_or(0, |file| file.limit()),
                    path: Some(path),
                };
                let layers = |digests| saved.layers.into_iter().flatten().zip(digests).map(layer).collect();
                (
                    saved.repo_tags.unwrap_or_default(),
                    self.document(&saved.config).and_then(|config| Plan::new(&config, layers)),
                )
            };
            return Ok(parse::<Vec<Saved>>(&bytes)?.into_iter().map(image).collect());
        }
        if self.member("index.json").is_err() {
            let remedy =
                "use an archive of `docker save`; unpack one of plain files with `berth cp - S:/`, and commit that";
            return Err(malformed(format!("it has neither manifest.json nor index.json; {remedy}")));
        }
        // Entries of one name are one image's platforms.
        let mut groups: Vec<(Vec<String>, Vec<_>)> = Vec::new();
        for entry in
            parse::<Manifest>(&self.document("index.json")?)?.manifests.unwrap_or_default().into_iter().take(1000)
        {
            let keys = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
            let names: Vec<_> = keys.iter().filter_map(|key| entry.annotations.get(*key).cloned()).take(1).collect();
            match groups.iter_mut().find(|group| group.0 == names) {
                Some(group) => group.1.push(entry),
                None => groups.push((names, vec![entry])),
            }
        }
        let resolve = |entries| Plan::resolve(Manifest::index(entries), |digest, _| self.document(&blob(digest)));
        Ok(groups.into_iter().map(|(names, entries)| (names, resolve(entries))).collect())
    }

    /// The image called `tag`, or the only one.
    pub fn pick(&self, tag: Option<&str>) -> Result<Plan, Error> {
        let mut images = self.images()?;
        let names = images.iter().flat_map(|image| &image.0).take(20).cloned().collect::<Vec<_>>().join(", ");
        let same = |name: &str, tag: &str| {
            name == tag
                || name.parse::<Reference>().is_ok_and(|name| tag.parse::<Reference>().is_ok_and(|tag| tag == name))
        };
        images.retain(|image| tag.is_none_or(|tag| image.0.iter().any(|name| same(name, tag))));
        match images.pop() {
            Some((_, plan)) if images.is_empty() => plan,
            _ => Err(Error::Ambiguous(names)),
        }
    }
}

fn blob(digest: &Digest) -> String {
    format!("blobs/sha256/{}", digest.hex())
}
