//! For operators: JSON logs, OTLP traces and Prometheus metrics.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use berth::ChannelInfo;
use berth_runtime::accept;
use berth_runtime::fd::Fd;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::WithExportConfig;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tonic::codegen::http;
use tracing::level_filters::LevelFilter;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::driver::Driver;

/// Only berth's own lines are logged, because a library's may show a request. `level` may also be the gateway's filter.
pub fn start(level: &str, collector: Option<&str>) -> Result<Option<SdkTracerProvider>> {
    let ours = |level| Targets::new().with_target("berth", level);
    let level = level.split(',').find_map(|part| part.parse().ok()).unwrap_or(LevelFilter::INFO);
    let exporter =
        collector.map(|url| opentelemetry_otlp::SpanExporter::builder().with_tonic().with_endpoint(url).build());
    let resource = Resource::builder().with_service_name(super::DRIVER_NAME).build();
    let exporter = exporter.transpose().context("cannot use --otlp-endpoint")?;
    let traces = exporter
        .map(|exporter| SdkTracerProvider::builder().with_batch_exporter(exporter).with_resource(resource).build());
    tracing_subscriber::registry()
        .with(tracing_subscriber::fmt::layer().json().with_writer(std::io::stderr).with_filter(ours(level)))
        .with(traces.as_ref().map(|traces| {
            tracing_opentelemetry::layer().with_tracer(traces.tracer("berth")).with_filter(ours(LevelFilter::INFO))
        }))
        .init();
    Ok(traces)
}

/// The span of one RPC, under the gateway's own.
pub fn span(request: &http::Request<()>) -> tracing::Span {
    let header = |name: &str| Some((name.to_owned(), request.headers().get(name)?.to_str().ok()?.to_owned()));
    let carrier: HashMap<_, _> = ["traceparent", "tracestate"].into_iter().filter_map(header).collect();
    let span =
        tracing::info_span!("rpc", otel.name = request.uri().path().trim_start_matches('/'), otel.kind = "server");
    let _ = span.set_parent(TraceContextPropagator::new().extract(&carrier));
    span
}

type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    pub boot_seconds: Histogram,
    channels: Family<Labels, Counter>,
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

pub fn serve_metrics(driver: Arc<Driver>, address: SocketAddr) -> Result<impl Future<Output = std::io::Error>> {
    let listener =
        accept::listen_tcp(address).and_then(Fd::new).with_context(|| format!("cannot serve metrics on {address}"))?;
    let serve =
        move |socket| _ = tokio::spawn(tokio::time::timeout(Duration::from_secs(10), scrape(driver.clone(), socket)));
    Ok(async move { accept::serve(&listener, serve).await })
}

/// Any request gets the metrics.
async fn scrape(driver: Arc<Driver>, mut socket: Fd) -> Result<()> {
    let mut head = BufReader::new(socket.clone().take(16 << 10)).lines();
    while head.next_line().await?.is_some_and(|line| !line.is_empty()) {}
    let (sandboxes, mut registry, mut body) =
        (Family::<Labels, Gauge>::default(), Registry::with_prefix("berth"), String::new());
    for info in driver.berth.list().await.into_iter().flatten().filter(|info| info.labels.contains_key("openshell.id"))
    {
        sandboxes.get_or_create(&vec![("state", info.state.to_string())]).inc();
    }
    registry.register("sandboxes", "The gateway's sandboxes by state", sandboxes);
    registry.register(
        "boot_seconds",
        "From a ready image to a started supervisor",
        driver.metrics.boot_seconds.clone(),
    );
    registry.register("channels_closed", "Closed channels by kind and reason", driver.metrics.channels.clone());
    prometheus_client::encoding::text::encode(&mut body, &registry)?;
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(socket
        .write_all(
            format!(
                "HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
                body.len()
            )
            .as_bytes(),
        )
        .await?)
}
