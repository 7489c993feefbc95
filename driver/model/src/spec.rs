//! What a sandbox is made of: its options, with all that was settled when it was created.

use crate::name::Name;
use crate::options::{Options, Shape};

#[derive(Debug, Clone, PartialEq)]
pub struct Spec {
    /// Tells this sandbox from any other that has had its name.
    pub id: String,
    pub name: Name,
    pub created_at: String,
    pub image: String,
    /// The digest that names the image's disk.
    pub image_disk: String,
    /// The secret from which the guest's SSH host key is made.
    pub host_seed: [u8; 32],
    /// Who owns shared files in the guest.
    pub owner: Owner,
    /// With the image's configuration merged in.
    pub options: Options,
    /// That configuration by itself. The first release did not store it.
    pub image_defaults: Option<ImageDefaults>,
    /// The image's whole configuration as JSON, for a commit. Older sandboxes have none.
    pub image_config: Option<String>,
    /// The image's disk is in several files.
    pub is_image_layered: bool,
    pub disk_kind: DiskKind,
    /// What `update` has asked for.
    pub next_shape: Option<Shape>,
    /// It may be suspended. Whether it is, its folder tells; this keeps an older berth from booting it.
    pub guards_suspension: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum DiskKind {
    /// It has `sparse_super2`, which Linux does not resize while it is mounted.
    #[default]
    Fixed,
    Growable,
    /// Its file system may still have an earlier size.
    Grown,
}

impl Spec {
    /// A spec for these, with nothing of an image's configuration.
    pub fn new(id: String, name: Name, options: Options) -> Self {
        Self {
            id,
            name,
            created_at: String::new(),
            image: String::new(),
            image_disk: String::new(),
            host_seed: [0; 32],
            owner: Owner::default(),
            options,
            image_defaults: None,
            image_config: None,
            is_image_layered: false,
            disk_kind: DiskKind::Growable,
            next_shape: None,
            guards_suspension: false,
        }
    }

    pub fn at_next_boot(mut self) -> Self {
        if let Some(Shape { cpus, memory_bytes, disk_bytes }) = self.next_shape.take() {
            if disk_bytes != self.options.disk {
                self.disk_kind = DiskKind::Grown;
            }
            self.options.set_cpus(cpus);
            self.options.memory = memory_bytes;
            self.options.disk = disk_bytes;
        }
        self
    }
}

/// What an image gives a sandbox whose options say nothing else.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ImageDefaults {
    pub env: Vec<(String, String)>,
    pub workdir: Option<String>,
    pub user: Option<String>,
    pub stop_signal: Option<u8>,
}

impl ImageDefaults {
    pub fn merge_into(&self, options: &mut Options) {
        options.env.splice(0..0, self.env.iter().cloned());
        options.workdir = options.workdir.take().or(self.workdir.clone()).filter(|path| !path.is_empty());
        options.user = options.user.take().or(self.user.clone()).filter(|user| !user.is_empty());
        options.stop_signal = options.stop_signal.or(self.stop_signal);
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}
