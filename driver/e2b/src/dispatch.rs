//! Decides whom a request is for: the control API, a guest, or berth's own API.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use hyper::server::conn::http1;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tower_service::Service;
use tracing::debug;

use crate::domain::GuestAddress;
use crate::error::{Answer, Failure, Kind};
use crate::front::Front;
use crate::request::header;
use crate::{control, envd, interpreter, preview};

/// For a tunnel's handshake, and for the head of each request in it.
const HEAD_TIMEOUT: Duration = Duration::from_secs(60);
/// The first byte from a client that speaks TLS.
const HANDSHAKE: u8 = 0x16;

/// One router for E2B's requests, and for those of `api`.
pub fn join(front: Front, api: Router) -> Router {
    let front = Arc::new(front);
    Router::new().fallback(async move |request: Request| {
        if request.method() == Method::CONNECT {
            return open_tunnel(front, request).unwrap_or_else(Failure::plain);
        }
        let path = request.uri().path();
        if (path.starts_with("/v1/") || path == "/metrics") && guest_address(&front, &request).is_none() {
            return api.clone().call(request).await.into_response();
        }
        serve(front, request).await
    })
}

/// With `E2B_SANDBOX_URL` the SDKs name the guest in headers, and otherwise in the host.
fn guest_address(front: &Front, request: &Request) -> Option<GuestAddress> {
    let headers = request.headers();
    if let Some((id, port)) = header(headers, preview::SANDBOX_ID).zip(header(headers, preview::SANDBOX_PORT)) {
        return Some(GuestAddress { id: id.into(), port: port.parse().ok()? });
    }
    front.domain.guest_address(header(headers, "host")?)
}

async fn serve(front: Arc<Front>, request: Request) -> Response {
    let answer = match guest_address(&front, &request) {
        Some(GuestAddress { id, port: envd::PORT }) => return envd::serve(&front, Some(&id), request).await,
        Some(GuestAddress { id, port: interpreter::PORT }) => interpreter::serve(&front, &id, request).await,
        Some(address) => preview::serve(&front, &address, request).await,
        // A signed URL, which names no sandbox.
        None if request.uri().path() == "/files" => return envd::serve(&front, None, request).await,
        None => control::serve(front, request).await.map_err(Failure::for_control),
    };
    answer.unwrap_or_else(Failure::plain)
}

/// The server is a proxy for its own hosts, so that those need no DNS. It dials nothing.
fn open_tunnel(front: Arc<Front>, mut request: Request) -> Answer<Response> {
    let host = request.uri().host().unwrap_or_default().to_owned();
    if front.domain.label(&host).is_none() {
        let domain = &front.domain.name;
        return Err(Kind::Forbidden.because(format!("this proxy leads only to *.{domain}; put {host} in NO_PROXY")));
    }
    let upgrade = hyper::upgrade::on(&mut request);
    tokio::spawn(async move {
        if let Err(error) = serve_tunnel(front, upgrade).await {
            debug!(%error, "a tunnel has broken");
        }
    });
    Ok(StatusCode::OK.into_response())
}

async fn serve_tunnel(front: Arc<Front>, upgrade: OnUpgrade) -> anyhow::Result<()> {
    let mut stream = BufReader::new(TokioIo::new(upgrade.await?));
    if tokio::time::timeout(HEAD_TIMEOUT, stream.fill_buf()).await??.first() != Some(&HANDSHAKE) {
        return serve_connection(front, stream).await;
    }
    let stream = tokio::time::timeout(HEAD_TIMEOUT, front.tls().accept(stream)).await??;
    serve_connection(front, stream).await
}

async fn serve_connection(
    front: Arc<Front>,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> anyhow::Result<()> {
    let service = hyper::service::service_fn(move |request: Request<hyper::body::Incoming>| {
        let response = serve(front.clone(), request.map(Body::new));
        async move { Ok::<_, Infallible>(response.await) }
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
    Ok(http.serve_connection(TokioIo::new(stream), service).with_upgrades().await?)
}
