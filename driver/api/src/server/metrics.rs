//! What `/metrics` shows.

use berth_client::{Client, Result};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
pub struct Metrics {
    requests: Family<Labels, Counter>,
}

impl Metrics {
    pub fn count(&self, operation: &str, status: u16) {
        self.requests.get_or_create(&vec![("operation", operation.into()), ("status", status.to_string())]).inc();
    }

    pub async fn text(&self, client: &Client) -> Result<String> {
        let states = Family::<Labels, Gauge>::default();
        for info in client.list().await? {
            let state = info.map_or("unreadable".into(), |info| info.state.to_string());
            states.get_or_create(&vec![("state", state)]).inc();
        }
        let total = berth_serving::total(&berth_serving::census(client)?);
        let mut registry = Registry::with_prefix("berth");
        registry.register("api_requests", "Requests that this server has answered", self.requests.clone());
        registry.register("sandboxes", "Sandboxes in the home", states);
        registry.register("cpus", "CPUs of those that run", ConstGauge::new(total.cpus));
        registry.register("memory_bytes", "Memory of those that run", ConstGauge::new(total.memory));
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).map_err(std::io::Error::other)?;
        Ok(text)
    }
}
