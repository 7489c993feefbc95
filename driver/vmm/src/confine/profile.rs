//! The kinds of process that are confined.

use berth_files::Share;

#[derive(Debug, Clone, Copy)]
pub enum Profile<'a> {
    /// No file at all.
    Vmm,
    /// The shares, and nothing else.
    FileServer(&'a [Share]),
    /// No file, and no socket but those that it is handed.
    Secrets,
}
