//! Passes a guest's requests to the server, and the responses back, in the version of HTTP that both speak.

use std::convert::Infallible;
use std::error::Error;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue, UPGRADE};
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode, client, server};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Mutex;

use crate::exchange::{Exchange, Rewritten};
use crate::masked::mask;
use crate::upload::Upload;

/// The most that the head of a request or a response may take.
const MAX_HEAD: u32 = 128 << 10;
const MAX_HEADERS: usize = 256;
const MAX_STREAMS: u32 = 100;
/// What one HTTP/2 connection may have on its way in, on each side, and what one stream may have on its way out.
const WINDOW: u32 = 2 << 20;
const SEND_BUFFER: usize = 64 << 10;

type Body = UnsyncBoxBody<Bytes, hyper::Error>;
pub(crate) type Failure = Box<dyn Error + Send + Sync>;

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Version {
    Http1,
    Http2,
}

impl Version {
    /// In TLS, with the preferred one first.
    pub(crate) const NAMES: [&[u8]; 3] = [b"h2", b"http/1.1", b"http/1.0"];

    pub(crate) fn named(name: Option<&[u8]>) -> Self {
        if name == Some(b"h2") { Self::Http2 } else { Self::Http1 }
    }
}

enum Upstream {
    Http1(Mutex<client::conn::http1::SendRequest<Upload>>),
    Http2(client::conn::http2::SendRequest<Upload>),
    /// With the reason.
    Refused(String),
}

struct Proxy {
    exchange: Arc<Exchange>,
    upstream: Upstream,
    /// The server's connection also ends when it is upgraded, and then the guest's must not.
    is_upgrading: AtomicBool,
    /// The guest's connection and the server's, once both have been promised.
    upgrades: Mutex<Option<[OnUpgrade; 2]>>,
}

/// Returns once the guest's connection has ended.
pub async fn proxy(
    exchange: Arc<Exchange>,
    version: Version,
    guest: impl Stream,
    server: impl Stream,
) -> Result<(), Failure> {
    let server = TokioIo::new(server);
    if version == Version::Http2 {
        let mut builder = client::conn::http2::Builder::new(TokioExecutor::new());
        builder.max_header_list_size(MAX_HEAD).max_send_buf_size(SEND_BUFFER);
        builder.initial_connection_window_size(WINDOW).initial_stream_window_size(WINDOW / 2);
        let (sender, connection) = builder.handshake(server).await?;
        return Proxy::new(exchange, Upstream::Http2(sender)).serve_http2(guest, connection).await;
    }
    let mut builder = client::conn::http1::Builder::new();
    builder.preserve_header_case(true).max_buf_size(MAX_HEAD as usize).max_headers(MAX_HEADERS);
    let (sender, connection) = builder.handshake(server).await?;
    Proxy::new(exchange, Upstream::Http1(sender.into())).serve_http1(guest, connection.with_upgrades()).await
}

/// Answers each request with the reason, which a user is likelier to see than a failed handshake's.
pub(crate) async fn refuse(
    exchange: Arc<Exchange>,
    version: Version,
    guest: impl Stream,
    why: String,
) -> Result<(), Failure> {
    let proxy = Proxy::new(exchange, Upstream::Refused(why));
    match version {
        Version::Http1 => proxy.serve_http1(guest, std::future::pending::<()>()).await,
        Version::Http2 => proxy.serve_http2(guest, std::future::pending::<()>()).await,
    }
}

impl Proxy {
    fn new(exchange: Arc<Exchange>, upstream: Upstream) -> Arc<Self> {
        Arc::new(Self { exchange, upstream, is_upgrading: false.into(), upgrades: Mutex::default() })
    }

    /// `upstream` carries the server's connection. If that fails, so do its requests, which tell the guest why.
    async fn serve_http1(self: Arc<Self>, guest: impl Stream, upstream: impl Future) -> Result<(), Failure> {
        let mut builder = server::conn::http1::Builder::new();
        builder.preserve_header_case(true).auto_date_header(false);
        builder.max_buf_size(MAX_HEAD as usize).max_headers(MAX_HEADERS);
        let service = service_fn(|request| self.clone().answer(request));
        let mut connection = pin!(builder.serve_connection(TokioIo::new(guest), service).with_upgrades());
        tokio::select! {
            biased;
            _ = upstream => {
                if !self.is_upgrading.load(Ordering::Relaxed) {
                    connection.as_mut().graceful_shutdown();
                }
                connection.await?;
            }
            served = &mut connection => served?,
        }
        let Some([guest, server]) = self.upgrades.lock().await.take() else { return Ok(()) };
        tokio::io::copy_bidirectional(&mut TokioIo::new(guest.await?), &mut TokioIo::new(server.await?)).await?;
        Ok(())
    }

    async fn serve_http2(self: Arc<Self>, guest: impl Stream, upstream: impl Future) -> Result<(), Failure> {
        let mut builder = server::conn::http2::Builder::new(TokioExecutor::new());
        builder.auto_date_header(false).max_header_list_size(MAX_HEAD).max_concurrent_streams(MAX_STREAMS);
        builder.initial_connection_window_size(WINDOW).max_send_buf_size(SEND_BUFFER);
        let service = service_fn(|request| self.clone().answer(request));
        let mut connection = pin!(builder.serve_connection(TokioIo::new(guest), service));
        tokio::select! {
            _ = upstream => connection.as_mut().graceful_shutdown(),
            served = &mut connection => return Ok(served?),
        }
        Ok(connection.await?)
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
        let (head, body) = request.into_parts();
        let name = &self.exchange.target.name;
        let (status, why) = match &self.upstream {
            Upstream::Refused(why) => (StatusCode::BAD_GATEWAY, why.clone()),
            _ if !self.exchange.is_addressed_here(&head) => {
                (StatusCode::MISDIRECTED_REQUEST, format!("a request on a connection to {name} names another host"))
            }
            _ => {
                let failed = |error| own_response(StatusCode::BAD_GATEWAY, &format!("{name} gave no answer: {error}"));
                return Ok(self.forward(Request::from_parts(head, body)).await.unwrap_or_else(failed));
            }
        };
        self.exchange.report_refusal(&why);
        Ok(own_response(status, &why))
    }

    async fn forward(&self, mut request: Request<Incoming>) -> Result<Response<Body>, Failure> {
        self.is_upgrading.store(request.headers().contains_key(UPGRADE), Ordering::Relaxed);
        let guest_upgrade = hyper::upgrade::on(&mut request);
        let (mut head, body) = request.into_parts();
        let Rewritten { masks, lookout } = self.exchange.rewrite(&mut head)?;
        let body = Upload::new(body, lookout, self.exchange.clone());
        let mut response = self.upstream.send(Request::from_parts(head, body)).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            *self.upgrades.lock().await = Some([guest_upgrade, hyper::upgrade::on(&mut response)]);
        } else {
            self.is_upgrading.store(false, Ordering::Relaxed);
        }
        Ok(mask(response, masks).map(BodyExt::boxed_unsync))
    }
}

impl Upstream {
    async fn send(&self, request: Request<Upload>) -> Result<Response<Incoming>, Failure> {
        match self {
            Self::Http1(sender) => {
                let mut sender = sender.lock().await;
                sender.ready().await?;
                Ok(sender.send_request(request).await?)
            }
            Self::Http2(sender) => Ok(sender.clone().send_request(request).await?),
            Self::Refused(why) => Err(why.as_str().into()),
        }
    }
}

fn own_response(status: StatusCode, why: &str) -> Response<Body> {
    let mut response =
        Response::new(Full::from(format!("berth: {why}\n")).map_err(|never| match never {}).boxed_unsync());
    *response.status_mut() = status;
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}
