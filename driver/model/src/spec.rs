//! What a sandbox is made of: its options, with all that was settled when it was created.

use crate::name::Name;
use crate::options::Options;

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
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}
