//! Work that may block, and that must not stop halfway because its caller has gone.

use std::io;

use berth_client::Result;
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};

/// Each thread holds a receiver.
#[derive(Debug, Default)]
pub struct Threads(watch::Sender<()>);

impl Threads {
    /// Does `work` on a thread of its own, while the runtime's one thread goes on with every stream.
    pub async fn run<T: Send + 'static>(&self, work: impl AsyncFnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let (sender, result) = oneshot::channel();
        let running = self.0.subscribe();
        let runtime = Handle::current();
        std::thread::Builder::new().spawn(move || {
            if sender.send(runtime.block_on(work())).is_err() {
                tracing::debug!("a caller left before its answer");
            }
            drop(running);
        })?;
        result.await.map_err(io::Error::other)?
    }

    pub async fn finished(&self) {
        self.0.closed().await;
    }
}
