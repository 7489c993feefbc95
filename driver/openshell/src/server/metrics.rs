//! What the driver counts.

use berth_client::ChannelInfo;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

pub type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    pub boot_seconds: Histogram,
    pub channels: Family<Labels, Counter>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self { boot_seconds: Histogram::new(exponential_buckets(0.05, 2.0, 12)), channels: Family::default() }
    }
}

impl Metrics {
    pub fn count(&self, closed: &ChannelInfo) {
        let word = |value: serde_json::Value| value.as_str().unwrap_or_default().to_owned();
        self.channels
            .get_or_create(&vec![
                ("kind", word(serde_json::json!(closed.kind))),
                ("reason", word(serde_json::json!(closed.reason))),
            ])
            .inc();
    }
}
