//! Brings an image from its source into the store.

use std::io::{self, Read};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;

use berth_store::{AtomicWrite, Unfinished};
use tracing::warn;

use super::{Image, RecordFile, Store, disk_is_whole};
use crate::archive::Archive;
use crate::digest::Digest;
use crate::error::{Error, check_digest};
use crate::layers::Builder;
use crate::oci::{Layer, Plan};
use crate::options::Progress;
use crate::reference::{Reference, Source};
use crate::registry::Registry;
use crate::stream::{Hashed, Watched, decompressed, read_ahead};
use crate::{builtin, engine};

const PARALLEL_DOWNLOADS: usize = 4;

impl Store {
    /// The stored image of that name, which is fetched if there is none. A file or an engine is always asked.
    pub fn get(&self, source: &Source, progress: &dyn Progress) -> Result<Image, Error> {
        match (source, self.find(source)?) {
            (Source::Builtin | Source::Named(_), Some(image)) => Ok(image),
            (Source::Engine(name), Some(image)) if image.record.id == engine::id(name)? => Ok(image),
            _ => self.pull(source, progress),
        }
    }

    /// As [`Store::get`], but a tag that came from a registry is asked for again. If that fails, the stored image stands.
    pub fn refresh(&self, source: &Source, progress: &dyn Progress) -> Result<Image, Error> {
        let (Source::Named(Reference { digest: None, .. }), Some(stored)) = (source, self.find(source)?) else {
            return self.get(source, progress);
        };
        if !self.was_pulled(&stored.record.name)? {
            return Ok(stored);
        }
        match self.pull(source, progress) {
            Err(error @ Error::Unreachable(..)) => {
                warn!(%error, "using the stored {source}, which may be out of date");
                Ok(stored)
            }
            image => image,
        }
    }

    /// Asks the source what the name means now, and stores that.
    pub fn pull(&self, source: &Source, progress: &dyn Progress) -> Result<Image, Error> {
        let (name, max_bytes) = (source.to_string(), self.options.max_bytes);
        let (archive, tag, id) = match source {
            Source::Named(reference) => return self.pull_through_mirrors(reference, progress),
            Source::Builtin => {
                let (plan, layer) =
                    builtin::make(&builtin::find_busybox(&self.options.busybox).ok_or(Error::NoBusybox)?)?;
                return self.import(name, false, &plan, progress, |_| Ok(&layer[..]));
            }
            Source::Local { path, tag } => (Archive::open(path, &self.scratch()?, max_bytes)?, tag.as_deref(), None),
            Source::Engine(reference) => {
                // Asked first, so that an image which changes in between is exported again next time.
                let id = engine::id(reference)?;
                (Archive::spool(engine::export(reference)?, &self.scratch()?, max_bytes)?, None, Some(id))
            }
        };
        let plan = archive.pick(tag)?;
        let plan = Plan { id: id.unwrap_or(plan.id), ..plan };
        self.import(name, false, &plan, progress, |index| archive.layer(&plan.layers[index]))
    }

    /// Stores each image of an archive under the names that it has there. One without is named after the file.
    pub fn load(&self, path: &Path, progress: &dyn Progress) -> Result<Vec<Image>, Error> {
        let archive = Archive::open(path, &self.scratch()?, self.options.max_bytes)?;
        let stem = path.file_prefix().unwrap_or_default().to_string_lossy().to_lowercase();
        let stem = if stem.parse::<Reference>().is_ok() { stem } else { "loaded".into() };
        let mut images = Vec::new();
        for (names, plan) in archive.images()? {
            let plan = plan?;
            // An OCI layout often has a bare tag for a name.
            let complete =
                |name: &String| if name.contains([':', '/']) { name.clone() } else { format!("{stem}:{name}") };
            for name in names.iter().map(complete).chain(names.is_empty().then(|| stem.clone())) {
                let name = name.parse::<Reference>()?.to_string();
                images.push(self.import(name, false, &plan, progress, |index| archive.layer(&plan.layers[index]))?);
            }
        }
        Ok(images)
    }

    fn pull_through_mirrors(&self, reference: &Reference, progress: &dyn Progress) -> Result<Image, Error> {
        for mirror in &self.mirrors {
            let Some(mirrored) = mirror.reference(reference) else { continue };
            let options = mirror.options(&self.options);
            match Registry::new(&mirrored, &options).and_then(|registry| self.pull_from(&registry, reference, progress))
            {
                Err(error @ (Error::Write(_) | Error::Cancelled)) => return Err(error),
                Err(error) => warn!(%error, "the mirror {} has failed", mirrored.registry),
                image => return image,
            }
        }
        self.pull_from(&Registry::new(reference, &self.options)?, reference, progress)
    }

    /// The image is stored as `reference`, whatever `registry` calls it.
    fn pull_from(
        &self,
        registry: &Registry<'_>,
        reference: &Reference,
        progress: &dyn Progress,
    ) -> Result<Image, Error> {
        let (plan, scratch, next) = (registry.plan()?, self.scratch()?, AtomicUsize::new(0));
        if plan.layers.iter().fold(0_u64, |sum, layer| sum.saturating_add(layer.size)) > self.options.max_bytes {
            return Err(Error::TooLarge(self.options.max_bytes));
        }
        let (senders, downloads): (Vec<_>, Vec<_>) = plan.layers.iter().map(|_| mpsc::channel()).unzip();
        let download = || {
            while let index = next.fetch_add(1, Ordering::Relaxed)
                && let Some(layer) = plan.layers.get(index).filter(|_| !registry.is_cancelled())
            {
                let report = |done| {
                    progress.layer("Downloading", &layer.digest, done, layer.size);
                    if progress.cancelled() {
                        registry.cancel();
                    }
                };
                let file = tempfile::tempfile_in(&scratch).map_err(Error::Write);
                // The receivers outlive every sender.
                let _ = senders[index].send(file.and_then(|file| registry.download(layer, file, report)));
            }
            // Whoever still waits for a layer that nobody took must hear of it.
            if registry.is_cancelled() {
                senders.iter().for_each(|sender| _ = sender.send(Err(Error::Cancelled)));
            }
        };
        std::thread::scope(|scope| {
            // The first layer is converted while the later ones still arrive. A stored disk needs none.
            let image = self.import(reference.to_string(), true, &plan, progress, |index| {
                (0..PARALLEL_DOWNLOADS).filter(|_| index == 0).for_each(|_| _ = scope.spawn(download));
                downloads[index].recv().unwrap_or(Err(Error::Cancelled))
            });
            registry.cancel();
            image
        })
    }

    fn import<R: Read + Send>(
        &self,
        name: String,
        pulled: bool,
        plan: &Plan,
        progress: &dyn Progress,
        open: impl Fn(usize) -> Result<R, Error>,
    ) -> Result<Image, Error> {
        let file = RecordFile { pulled, ..RecordFile::new(name, plan.id.clone(), plan.disk(), plan.config.clone()) };
        self.build(file, |builder| {
            let mut layers = plan.layers.iter().enumerate();
            layers.try_for_each(|(index, layer)| convert(builder, layer, open(index)?, progress))
        })
    }

    /// Stores a record. Unless its disk is there already, `fill` adds the layers of that.
    pub(super) fn build(
        &self,
        mut file: RecordFile,
        fill: impl FnOnce(&mut Builder<'_>) -> Result<(), Error>,
    ) -> Result<Image, Error> {
        let (disk, lock) = (file.record.disk.clone(), self.lock()?);
        self.discard(Vec::new())?;
        if let Some(twin) = self.records()?.into_iter().find(|twin| twin.disk == disk)
            && disk_is_whole(&self.disk_path(&disk))?
        {
            file.record.size = twin.size;
            file.record.accounts = twin.accounts;
            return self.name(file);
        }
        let scratch = self.root.join("tmp");
        let unfinished = Unfinished::new(&scratch).map_err(Error::Write)?;
        drop(lock);
        let mut builder = Builder::new(&unfinished.file, self.options.max_bytes);
        fill(&mut builder)?;
        file.record.accounts = builder.accounts()?;
        builder.finish(disk.uuid())?;
        // The long sync comes before the lock.
        unfinished.file.sync_all().map_err(Error::Write)?;
        file.record.size = unfinished.file.metadata().map_err(Error::Write)?.len();
        let _lock = self.lock()?;
        // Another import may have been quicker, and its disk may be in use already.
        let path = self.disk_path(&disk);
        if !disk_is_whole(&path)? {
            unfinished.named(&scratch).and_then(|file| AtomicWrite::to(&path).publish(file)).map_err(Error::Write)?;
        }
        self.name(file)
    }
}

/// Adds a layer to the disk, and checks it against its digest on the way.
fn convert(
    builder: &mut Builder<'_>,
    layer: &Layer,
    source: impl Read + Send,
    progress: &dyn Progress,
) -> Result<(), Error> {
    let mut done = 0;
    let report = |bytes: &[u8]| {
        done += bytes.len() as u64;
        progress.layer("Converting", &layer.digest, done, layer.size);
        if progress.cancelled() { Err(io::Error::other(Error::Cancelled)) } else { Ok(()) }
    };
    let check = |digest: Option<Digest>| digest.map_or(Ok(()), |digest| check_digest(&layer.digest, &digest));
    let mut packed = Hashed::new(Watched(source, report), layer.path.is_none());
    let added = read_ahead(decompressed(&mut packed).map_err(Error::Layer)?, |tar| {
        let mut tar = Hashed::new(tar, layer.path.is_some());
        builder.add(&mut tar).and_then(|()| check(tar.digest()))
    });
    // Damage is better told as such than by its effects.
    if matches!(added, Ok(()) | Err(Error::Layer(_) | Error::Malformed(_))) {
        io::copy(&mut packed, &mut io::sink()).map_err(Error::Layer)?;
        check(packed.digest())?;
    }
    added
}
