//! An image's disk, which is uncompressed EROFS.

mod format;
mod layout;
mod read;
mod write;

pub use format::{MAX_XATTRS, xattr, xattrs};
pub use read::Reader;
pub use write::Writer;
