//! File trees as tar streams, for `berth cp`. The same code packs and unpacks on host and guest.
//!
//! A stream holds one tree. Its first entry is the root, named as the source was, or `.` if only a
//! folder's contents are meant. The unpacker trusts nothing in it: below the destination it works
//! through folder descriptors and follows no link.

mod error;
mod pack;
mod unpack;

pub use error::CopyError;
pub use pack::{pack, root_name};
pub use unpack::{Owner, unpack, unpack_as};
