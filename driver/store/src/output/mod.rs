//! What outlasts a VM of its processes' output: that of the main one, in files named `main.STREAM.OFFSET`.

mod recorder;
mod replay;
mod segments;

pub use recorder::Recorder;
pub use replay::Replay;
pub use segments::forget_main;
