//! For operators: JSON logs and OTLP traces.

use std::collections::HashMap;

use anyhow::{Context, Result};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::WithExportConfig;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tonic::codegen::http;
use tracing::level_filters::LevelFilter;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::command::DRIVER_NAME;

/// Only berth's own lines are logged, because a library's may show a request. `level` may also be the gateway's filter.
pub fn start(level: &str, collector: Option<&str>) -> Result<Option<SdkTracerProvider>> {
    let ours = |level| Targets::new().with_target("berth", level);
    let level = level.split(',').find_map(|part| part.parse().ok()).unwrap_or(LevelFilter::INFO);
    let exporter =
        collector.map(|url| opentelemetry_otlp::SpanExporter::builder().with_tonic().with_endpoint(url).build());
    let resource = Resource::builder().with_service_name(DRIVER_NAME).build();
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
    // It fails whenever no traces are being sent.
    if let Err(error) = span.set_parent(TraceContextPropagator::new().extract(&carrier)) {
        tracing::trace!(%error, "a span has no parent");
    }
    span
}
