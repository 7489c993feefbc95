//! The Connect protocol with its JSON codec.

use std::io;
use std::time::Duration;

use async_stream::stream;
use axum::body::{Body, Bytes};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::{Stream, StreamExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

use crate::error::{Answer, Failure, Kind, not_honoured};
use crate::request::{self, MAX_MESSAGE, header};

const STREAM_TYPE: &str = "application/connect+json";
const MESSAGE: u8 = 0;
const END: u8 = 2;
const DEFAULT_KEEPALIVE: u32 = 90;

/// What the headers say of a call.
pub struct Call {
    pub user: Option<String>,
    pub timeout: Option<Duration>,
    /// The longest that a stream is silent.
    pub keepalive: Duration,
}

impl Call {
    pub fn read(headers: &HeaderMap) -> Answer<Self> {
        if header(headers, "content-type").is_some_and(|kind| !kind.contains("json")) {
            return Err(not_honoured("Content-Type", "use the JSON codec, as the SDKs do"));
        }
        let keepalive = number(headers, "keepalive-ping-interval")?.filter(|seconds| *seconds > 0);
        Ok(Self {
            user: header(headers, "authorization").map(user_of).transpose()?,
            timeout: number(headers, "connect-timeout-ms")?.filter(|millis| *millis > 0).map(Duration::from_millis),
            keepalive: Duration::from_secs(keepalive.unwrap_or(DEFAULT_KEEPALIVE.into())),
        })
    }
}

/// The protocol allows ten digits.
fn number(headers: &HeaderMap, name: &str) -> Answer<Option<u64>> {
    let Some(text) = header(headers, name) else { return Ok(None) };
    match text.parse() {
        Ok(number) if text.len() <= 10 => Ok(Some(number)),
        _ => Err(Kind::Invalid.because(format!("the header {name} is {text:?}; send a number of up to ten digits"))),
    }
}

fn user_of(authorization: &str) -> Answer<String> {
    let login = authorization.strip_prefix("Basic ").and_then(|encoded| BASE64_STANDARD.decode(encoded).ok());
    let login =
        login.ok_or_else(|| Kind::Unauthenticated.because("Authorization names no user; send Basic `NAME:`"))?;
    Ok(String::from_utf8_lossy(&login).split(':').next().unwrap_or_default().into())
}

/// The messages of a request that streams.
pub struct Messages(Box<dyn AsyncBufRead + Unpin + Send>);

impl Messages {
    pub fn new(body: Body) -> Self {
        Self(Box::new(request::reader(body)))
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Answer<Option<T>> {
        let frame = self.next_frame().await;
        let frame = frame.map_err(|error| Kind::Invalid.because(format!("cannot read a message: {error}")))?;
        frame.map(|bytes| request::json(&bytes)).transpose()
    }

    pub async fn first<T: DeserializeOwned>(&mut self) -> Answer<T> {
        self.next().await?.ok_or_else(|| Kind::Invalid.because("the request has no message; send one"))
    }

    /// Of a request that has one. While some of that is unread, the server would not notice that its client has left.
    pub async fn only<T: DeserializeOwned>(mut self) -> Answer<T> {
        let message = self.first().await?;
        match self.next::<Value>().await? {
            None => Ok(message),
            Some(_) => Err(Kind::Invalid.because("the request has a second message; send one")),
        }
    }

    async fn next_frame(&mut self) -> io::Result<Option<Vec<u8>>> {
        if self.0.fill_buf().await?.is_empty() {
            return Ok(None);
        }
        let (flag, len) = (self.0.read_u8().await?, self.0.read_u32().await? as usize);
        if flag != MESSAGE || len > MAX_MESSAGE {
            return Err(io::Error::other("it is compressed, or exceeds the limit of 32 MiB"));
        }
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes).await?;
        Ok(Some(bytes))
    }
}

fn frame(flag: u8, message: &Value) -> Bytes {
    let text = message.to_string();
    [&[flag], &(text.len() as u32).to_be_bytes()[..], text.as_bytes()].concat().into()
}

/// If the sandbox has ended, the connection is cut. The SDKs take that as the sign to ask `/health`.
pub fn respond(messages: impl Stream<Item = Answer<Value>> + Send + 'static) -> Response {
    let frames = stream! {
        let mut messages = std::pin::pin!(messages);
        loop {
            match messages.next().await {
                Some(Ok(message)) => yield Ok(frame(MESSAGE, &message)),
                Some(Err(Failure { kind: Kind::Gone | Kind::Unreachable, message })) => {
                    // hyper drops what it has not sent yet, and sends only while the body makes it wait.
                    tokio::task::yield_now().await;
                    break yield Err(io::Error::other(message));
                }
                Some(Err(failure)) => break yield Ok(frame(END, &json!({"error": failure.rpc_object()}))),
                None => break yield Ok(frame(END, &json!({}))),
            }
        }
    };
    ([(CONTENT_TYPE, STREAM_TYPE)], Body::from_stream(frames)).into_response()
}

/// A stream that fails before its first message.
pub fn refuse(failure: Failure) -> Response {
    ([(CONTENT_TYPE, STREAM_TYPE)], frame(END, &json!({"error": failure.rpc_object()}))).into_response()
}
