//! Speaks HTTP on one connection.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;

use berth_runtime::relay::{abort, settle};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};

use tower_service::Service;

use super::access::Caller;

/// For the head of a request to arrive, and so also the longest that a connection stays idle.
pub const HEAD_TIMEOUT: Duration = Duration::from_secs(60);

/// A second descriptor of a request's TCP socket, by which to choose how that closes.
#[derive(Clone)]
pub struct Tcp(pub Option<Arc<OwnedFd>>);

pub async fn serve(
    socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    tcp: Tcp,
    caller: Caller,
    router: Router,
) {
    let descriptor = tcp.0.clone();
    let service = hyper::service::service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(caller);
        request.extensions_mut().insert(tcp.clone());
        router.clone().call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
    if let Err(error) = http.serve_connection(TokioIo::new(socket), service).with_upgrades().await {
        tracing::debug!(%error, "a connection broke");
        // An answer's body has failed. Some clients take only a reset for a connection that is lost.
        if let Some(socket) = descriptor.filter(|_| error.is_user()) {
            abort(&socket);
            settle(&socket).await;
        }
    }
}
