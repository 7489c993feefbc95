//! What outlasts a VM of its processes' output.
//!
//! A stream is kept in segments, each a file that is named `ID.STREAM.OFFSET` after its first byte.

mod reader;
mod replay;
mod segments;
mod times;
mod writer;

pub use reader::{StoredFrames, StoredOutput, missing};
pub use replay::Replay;
pub use times::Times;
pub use writer::OutputWriter;
