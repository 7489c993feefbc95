//! Reads and writes what a sandbox is made of.

use berth_model::{Code, Error, Result, Spec, at};
use tracing::warn;

use super::folder::{SPEC, SPEC_COPY, SandboxFolder};
use crate::atomic::AtomicWrite;
use crate::records::spec::SpecRecord;
use crate::{files, format};

impl SandboxFolder {
    /// Its name is the folder's, since a rename moves that first.
    pub fn spec(&self) -> Result<Spec> {
        Ok(Spec { name: self.name().clone(), ..self.stored_spec()? })
    }

    /// The folder of the sandbox with this id, which may have been renamed since it was here.
    pub fn find_by_id(&self, id: &str) -> Result<Option<Self>> {
        let has_id = |folder: &Self| folder.read_spec(SPEC).is_ok_and(|spec| spec.id == id);
        if has_id(self) {
            return Ok(Some(self.clone()));
        }
        let entries = files::entries(&self.path().with_file_name(""))?.into_iter();
        Ok(entries
            .filter_map(|entry| Some(Self::new(entry.path, entry.name.parse().ok()?, self.ssh().clone())))
            .find(has_id))
    }

    /// Only a sandbox's keeper may, or without one whoever holds the folder's lock.
    pub fn change_spec(&self, change: impl FnOnce(Spec) -> Result<Spec>) -> Result<Spec> {
        let changed = change(self.stored_spec()?)?;
        self.store_spec(&changed).map(|()| changed)
    }

    fn stored_spec(&self) -> Result<Spec> {
        let failure = match self.read_spec(SPEC) {
            Err(error) if matches!(error.code(), Code::Damaged | Code::NoSuchSandbox) => error,
            spec => return spec,
        };
        let Ok(copy) = self.read_spec(SPEC_COPY) else { return Err(failure) };
        warn!("{} is damaged or missing, so its copy is used until the next start", self.path().join(SPEC).display());
        Ok(copy)
    }

    fn read_spec(&self, file: &str) -> Result<Spec> {
        let record: Option<SpecRecord> = format::read(&self.path().join(file))?;
        record.map(Spec::from).ok_or_else(|| Error::NoSuchSandbox(self.name().clone()))
    }

    /// Makes clients accept the spec's host key, and stores the spec. The sandbox exists from that moment.
    pub fn write_spec(&self, spec: &Spec) -> Result {
        self.ssh().trust(self.name(), &spec.host_seed)?;
        self.store_spec(spec)
    }

    fn store_spec(&self, spec: &Spec) -> Result {
        self.store_secrets(&spec.options.secrets, !spec.options.auto_remove)?;
        self.write_spec_file(SPEC, spec, !spec.options.auto_remove)?;
        // The change has been made, so a copy that cannot follow it has to go.
        if self.path().join(SPEC_COPY).exists()
            && let Err(error) = self.write_spec_file(SPEC_COPY, spec, false)
        {
            warn!(%error, "cannot keep a copy of the sandbox's spec");
            return files::remove_any(&self.path().join(SPEC_COPY));
        }
        Ok(())
    }

    /// Writes whichever of the spec, its copy and the known host key does not agree with `spec`.
    pub fn mend_spec(&self, spec: &Spec) -> Result {
        for file in [SPEC, SPEC_COPY] {
            if !self.read_spec(file).is_ok_and(|stored| stored == *spec) {
                self.write_spec_file(file, spec, file == SPEC)?;
            }
        }
        self.ssh().trust(self.name(), &spec.host_seed)
    }

    /// Makes clients accept the sandbox's host key again, if the file for that has been damaged.
    pub fn mend_known_host(&self) -> Result {
        self.ssh().trust(self.name(), &self.spec()?.host_seed)
    }

    fn write_spec_file(&self, file: &str, spec: &Spec, synced: bool) -> Result {
        let path = self.path().join(file);
        let record = SpecRecord::from(spec.clone());
        let line = format::encode(&record, record.features()).map_err(at(&path))?;
        AtomicWrite::to(&path).synced(synced).write(&line).map_err(at(&path))
    }
}
