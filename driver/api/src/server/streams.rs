//! Bodies that stream, in both directions.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use serde::Serialize;
use tokio::io::AsyncBufRead;
use tokio_util::io::StreamReader;

pub const JSON_LINES: &str = "application/x-ndjson";
/// The longest that a stream of events is silent, so that a client can tell a dead connection.
pub const KEEPALIVE: Duration = Duration::from_secs(10);

pub fn json(event: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(event).expect("an event's keys are strings")
}

pub fn line(event: &impl Serialize) -> Bytes {
    let mut line = json(event);
    line.push(b'\n');
    line.into()
}

pub fn response(media_type: &'static str, pieces: impl Stream<Item = Bytes> + Send + 'static) -> Response {
    ([(CONTENT_TYPE, media_type)], Body::from_stream(pieces.map(Ok::<_, Infallible>))).into_response()
}

pub fn json_lines(events: impl Stream<Item: Serialize> + Send + 'static) -> Response {
    response(JSON_LINES, events.map(|event| line(&event)))
}

/// A body that is cut short makes a read fail.
pub fn reader(body: Body) -> impl AsyncBufRead + Unpin {
    StreamReader::new(body.into_data_stream().map(|piece| piece.map_err(io::Error::other)))
}
