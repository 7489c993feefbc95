//! Serves the metrics to Prometheus.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_runtime::accept;
use berth_runtime::fd::Fd;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::driver::Driver;
use super::metrics::Labels;

const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REQUEST: u64 = 16 << 10;
const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn serve(driver: Arc<Driver>, address: SocketAddr) -> Result<impl Future<Output = std::io::Error>> {
    let listener =
        accept::listen_tcp(address).and_then(Fd::new).with_context(|| format!("cannot serve metrics on {address}"))?;
    let serve = move |socket| {
        let scrape = tokio::time::timeout(SCRAPE_TIMEOUT, scrape(driver.clone(), socket));
        tokio::spawn(async move {
            if let Err(error) = scrape.await.unwrap_or_else(|late| Err(late.into())) {
                tracing::warn!(%error, "a scrape of the metrics failed");
            }
        });
    };
    Ok(async move { accept::serve(&listener, serve).await })
}

/// Any request gets the metrics.
async fn scrape(driver: Arc<Driver>, mut socket: Fd) -> Result<()> {
    let mut head = BufReader::new(socket.clone().take(MAX_REQUEST)).lines();
    while head.next_line().await?.is_some_and(|line| !line.is_empty()) {}
    let body = render(&driver).await?;
    let length = body.len();
    let head =
        format!("HTTP/1.1 200 OK\r\nContent-Type: {CONTENT_TYPE}\r\nContent-Length: {length}\r\nConnection: close");
    Ok(socket.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await?)
}

async fn render(driver: &Driver) -> Result<String> {
    let sandboxes = Family::<Labels, Gauge>::default();
    for info in driver.client.list().await?.into_iter().flatten() {
        if info.labels.contains_key("openshell.id") {
            sandboxes.get_or_create(&vec![("state", info.state.to_string())]).inc();
        }
    }
    let metrics = &driver.metrics;
    let mut registry = Registry::with_prefix("berth");
    registry.register("sandboxes", "The gateway's sandboxes by state", sandboxes);
    registry.register("boot_seconds", "From a ready image to a started supervisor", metrics.boot_seconds.clone());
    registry.register("channels_closed", "Closed channels by kind and reason", metrics.channels.clone());
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)?;
    Ok(text)
}
