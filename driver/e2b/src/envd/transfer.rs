//! Downloads and uploads. Their bodies stream.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use async_compression::tokio::bufread::GzipDecoder;
use async_stream::stream;
use axum::Json;
use axum::body::Body;
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use berth_client::{Files, UserAttributes};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::io::{AsyncBufRead, BufReader};
use tokio_util::io::StreamReader;

use super::entries;
use super::files::files_of;
use crate::account::Account;
use crate::error::{Answer, Failure, Kind, not_honoured};
use crate::hosted::Hosted;
use crate::request::{self, header};

const BUFFER: usize = 64 << 10;
/// Of a form, between one piece of a file and the next.
const MOST_UNUSED: usize = 4 << 20;

type Contents = Box<dyn AsyncBufRead + Unpin + Send>;

fn no_path() -> Failure {
    Kind::Invalid.because("the request names no file; give `path`")
}

fn malformed(error: multer::Error) -> Failure {
    match error {
        multer::Error::StreamReadFailed(cause) => Kind::Invalid.because(format!("cannot read the form: {cause}")),
        error => Kind::Invalid.because(format!("cannot read the form: {error}")),
    }
}

/// A failure cuts the body off, so that it cannot pass for whole. No browser runs it as a page of this server's.
pub async fn download(hosted: &Hosted, account: &Account, path: Option<&str>) -> Answer<Response> {
    let path = account.resolve(path.ok_or_else(no_path)?)?;
    let (_, mut contents) = hosted.roots_files().await?.read(&path, 0, None).await?;
    let body = Body::from_stream(stream! {
        while let Some(piece) = contents.next_bytes().await.transpose() {
            yield piece;
        }
    });
    Ok(([(CONTENT_TYPE, "application/octet-stream"), (X_CONTENT_TYPE_OPTIONS, "nosniff")], body).into_response())
}

struct Upload<'a> {
    files: Files,
    account: &'a Account,
    attributes: UserAttributes,
}

impl Upload<'_> {
    async fn write(&self, path: &str, contents: impl AsyncBufRead + Unpin) -> Answer<Value> {
        let entry =
            self.files.write_with(&self.account.resolve(path)?, None, self.attributes.clone(), contents).await?;
        let mut object = json!({"name": entries::name(&entry), "type": "file", "path": entry.path});
        if !entry.attributes.is_empty() {
            object["metadata"] = json!(entries::metadata(&entry));
        }
        Ok(object)
    }

    /// `path` wins over a part's own name, since a signature covers only that.
    async fn write_parts(&self, path: Option<&str>, body: Body, boundary: String) -> Answer<Vec<Value>> {
        // The parser keeps all that it is fed until it finds a boundary, or the end of a part's headers.
        let unused = Arc::new(AtomicUsize::new(0));
        let fed = unused.clone();
        let pieces = body.into_data_stream().map(move |piece| match piece {
            Ok(piece) if fed.fetch_add(piece.len(), Ordering::Relaxed) + piece.len() <= MOST_UNUSED => Ok(piece),
            Ok(_) => Err(io::Error::other("it has over 4 MiB that is in no file")),
            Err(error) => Err(io::Error::other(error)),
        });
        let mut form = multer::Multipart::new(pieces, boundary);
        let mut written = Vec::new();
        while let Some(part) = form.next_field().await.map_err(malformed)? {
            if part.name() != Some("file") || path.is_some() && !written.is_empty() {
                return Err(
                    Kind::Invalid.because("the form has a part too many; send parts named `file`, one with `path`")
                );
            }
            let path = path.or(part.file_name()).ok_or_else(no_path)?.to_owned();
            let pieces = part.inspect(|_| unused.store(0, Ordering::Relaxed));
            let contents = StreamReader::new(pieces.map(|piece| piece.map_err(io::Error::other)));
            written.push(self.write(&path, Box::pin(contents)).await?);
        }
        Ok(written)
    }
}

fn attributes(headers: &HeaderMap) -> UserAttributes {
    let metadata = headers.iter().filter_map(|(name, value)| Some((name.as_str().strip_prefix("x-metadata-")?, value)));
    let text = |bytes| String::from_utf8_lossy(bytes).into();
    metadata.map(|(key, value)| (format!("{}{key}", entries::METADATA), text(value.as_bytes()))).collect()
}

fn decoded(headers: &HeaderMap, body: Body) -> Answer<Contents> {
    match header(headers, "content-encoding").map(str::to_ascii_lowercase).as_deref() {
        None | Some("identity") => Ok(Box::new(request::reader(body))),
        Some("gzip") => {
            let mut decoder = GzipDecoder::new(request::reader(body));
            decoder.multiple_members(true);
            Ok(Box::new(BufReader::with_capacity(BUFFER, decoder)))
        }
        Some(_) => Err(not_honoured("Content-Encoding", "send gzip, or the bytes as they are")),
    }
}

pub async fn upload(
    hosted: &Hosted,
    account: &Account,
    path: Option<&str>,
    headers: &HeaderMap,
    body: Body,
) -> Answer<Response> {
    let upload = Upload { files: files_of(hosted, account).await?, account, attributes: attributes(headers) };
    let path = path.filter(|path| !path.is_empty());

    let written = match multer::parse_boundary(header(headers, "content-type").unwrap_or_default()) {
        Ok(_) if headers.contains_key("content-encoding") => {
            return Err(not_honoured("Content-Encoding", "send a form as it is, or compress a single file"));
        }
        Ok(boundary) => upload.write_parts(path, body, boundary).await?,
        Err(multer::Error::NoBoundary) => return Err(Kind::Invalid.because("the form has no boundary; name one")),
        Err(_) => vec![upload.write(path.ok_or_else(no_path)?, decoded(headers, body)?).await?],
    };
    Ok(Json(written).into_response())
}
