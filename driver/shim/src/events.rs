//! Tells containerd what has happened.

use containerd_shim::Context;
use containerd_shim::event::Event;
use containerd_shim::publisher::RemotePublisher;
use tracing::warn;

pub struct Events {
    publisher: RemotePublisher,
    namespace: String,
}

impl Events {
    pub fn new(publisher: RemotePublisher, namespace: String) -> Self {
        Self { publisher, namespace }
    }

    /// What a containerd that is down misses, it learns from each task's state when it is back.
    pub async fn publish(&self, event: impl Event) {
        let topic = event.topic();
        if let Err(error) = self.publisher.publish(Context::default(), &topic, &self.namespace, Box::new(event)).await {
            warn!(%error, topic, "cannot publish an event");
        }
    }
}
