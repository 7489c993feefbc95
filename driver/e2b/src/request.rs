//! Takes a request apart.

use std::collections::BTreeMap;
use std::io;

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, Uri};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use tokio::io::AsyncBufRead;
use tokio_util::io::StreamReader;

use crate::error::{Answer, Kind};

/// Of a body that is read whole, or of one message in a stream.
pub const MAX_MESSAGE: usize = 32 << 20;

pub async fn whole(body: Body) -> Answer<Bytes> {
    let bytes = axum::body::to_bytes(body, MAX_MESSAGE).await;
    bytes.map_err(|error| Kind::Invalid.because(format!("cannot read the body ({error}); send at most 32 MiB")))
}

/// A body that is cut short makes a read fail.
pub fn reader(body: Body) -> impl AsyncBufRead + Unpin + Send {
    StreamReader::new(body.into_data_stream().map(|piece| piece.map_err(io::Error::other)))
}

/// Nothing at all counts as an empty object.
pub fn json<T: DeserializeOwned>(bytes: &[u8]) -> Answer<T> {
    let mut reader = serde_json::Deserializer::from_slice(if bytes.is_empty() { b"{}" } else { bytes });
    serde_path_to_error::deserialize(&mut reader)
        .map_err(|error| Kind::Invalid.because(format!("berth cannot honour this request: {error}")))
}

pub fn query<T: DeserializeOwned>(uri: &Uri) -> Answer<T> {
    let reader = serde_html_form::Deserializer::from_bytes(uri.query().unwrap_or("").as_bytes());
    serde_path_to_error::deserialize(reader)
        .map_err(|error| Kind::Invalid.because(format!("berth cannot honour this query: {error}")))
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

pub fn unescape(text: &str) -> String {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy().into()
}

pub fn check_variables(variables: &BTreeMap<String, String>) -> Answer<()> {
    match variables.iter().find(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')) {
        Some((name, _)) => Err(Kind::Invalid
            .because(format!("the variable {name:?} cannot be set; give it a name with no `=`, and no zero byte"))),
        None => Ok(()),
    }
}
