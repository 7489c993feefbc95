//! Makes an image of another and one more layer.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use berth_store::{AtomicWrite, ImageDisk, Unfinished};

use super::{Base, Image, RecordFile, Store, disk_is_whole};
use crate::configuration::Configuration;
use crate::digest::Digest;
use crate::erofs::Reader;
use crate::error::{Error, at};
use crate::export::write_layer;
use crate::layers::Builder;
use crate::reference::Reference;
use crate::stream::Hashed;
use crate::tree::Tree;

/// A disk with this many files is written anew as one. Docker loads no more than about twice as many layers.
const MAX_FILES: usize = 64;

impl Store {
    /// Stores `layer`, which is an uncompressed tar stream, on top of `base`. It takes time and room by the layer.
    #[doc(hidden)]
    pub fn commit(
        &self,
        name: &Reference,
        base: Base<'_>,
        configuration: Configuration,
        layer: impl Read,
    ) -> Result<Image, Error> {
        let scratch = self.root.join("tmp");
        let unfinished = {
            let _lock = self.lock()?;
            self.discard(Vec::new())?;
            Unfinished::new(&scratch).map_err(Error::Write)?
        };
        let reader = Reader::open(base.disk).map_err(at(base.disk))?;
        let (mut builder, below) = if reader.file_count < MAX_FILES {
            let builder = Builder::on_top(reader, &unfinished.file, self.options.max_bytes).map_err(at(base.disk))?;
            (builder, ImageDisk::paths(base.disk))
        } else {
            (self.flatten(&reader, base.disk, &unfinished.file)?, Vec::new())
        };
        let mut layer = Hashed::new(layer, true);
        builder.add(&mut layer)?;
        let layer = layer.digest().expect("the digest was wanted");
        let disk = Digest::of(format!("commit {} {layer}", base.digest).as_bytes());
        let accounts = builder.accounts()?;
        builder.finish(disk.uuid())?;
        unfinished.file.sync_all().map_err(Error::Write)?;

        let _lock = self.lock()?;
        let path = self.disk_path(&disk);
        let id = Digest::of(serde_json::json!([disk, configuration]).to_string().as_bytes());
        let publish = || {
            if !disk_is_whole(&path)? {
                ImageDisk::link_below(&below, &path).map_err(|error| Error::Write(io::Error::other(error)))?;
                unfinished
                    .named(&scratch)
                    .and_then(|file| AtomicWrite::to(&path).publish(file))
                    .map_err(Error::Write)?;
            }
            let mut file = RecordFile::new(name.to_string(), id, disk, configuration);
            file.record.accounts = accounts;
            for path in ImageDisk::paths(&path) {
                file.record.size += path.metadata().map_err(at(&path))?.blocks() * 512;
            }
            self.name(file)
        };
        publish().or_else(|error| self.discard(Vec::new()).and(Err(error)))
    }

    fn flatten<'f>(&self, base: &Reader, path: &Path, disk: &'f File) -> Result<Builder<'f>, Error> {
        let tree = base.tree().map_err(at(path))?;
        let (source, sink) = io::pipe().map_err(Error::Write)?;
        // The base has been accepted already. Its export has a block of headers for each entry, and more for some.
        let allowance =
            self.options.max_bytes.saturating_add(u64::from(base.blocks()) * 4096 + tree.nodes.len() as u64 * 16384);
        let mut builder = Builder::new(disk, allowance).with_free_holes();
        std::thread::scope(|scope| {
            let export = scope.spawn(|| write_layer(base, &Tree::default(), &tree, io::BufWriter::new(sink)).map(drop));
            builder.add(source)?;
            export.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(at(path))
        })?;
        Ok(builder)
    }
}
