//! Work that blocks, from async code.

use std::io;

use berth_model::Result;
use berth_store::SandboxFolder;
use berth_store::files::{self, Wait};

pub async fn run<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)?
}

/// Takes one of a folder's locks. Only one that is held costs a thread.
pub async fn acquire<T: Send + 'static>(
    folder: &SandboxFolder,
    take: fn(&SandboxFolder, Wait) -> Result<T>,
) -> Result<T> {
    match take(folder, Wait::No) {
        Err(error) if files::is_busy(&error) => {
            let folder = folder.clone();
            run(move || take(&folder, Wait::Yes)).await
        }
        taken => taken,
    }
}
