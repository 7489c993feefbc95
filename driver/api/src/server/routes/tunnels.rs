//! TCP connections into a guest.

use std::num::NonZeroU16;

use axum::Extension;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::response::{IntoResponse, Response};
use berth_client::{Error, Tunnel};
use berth_runtime::relay::{abort, close_cleanly, settle};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use tracing::debug;

use crate::server::connection::Tcp;
use crate::server::error::Answer;
use crate::server::extract::{Segment, Target};

/// With `Connection: Upgrade` and `Upgrade: tcp`, makes this connection one to a port in the guest
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/tunnels/{port}", responses((status = 101, description = "The guest has accepted it")))]
pub async fn open_tunnel(
    mut target: Target,
    Segment(port): Segment<NonZeroU16>,
    Extension(tcp): Extension<Tcp>,
    mut request: Request,
) -> Answer<Response> {
    let asks_for_tcp =
        request.headers().get(UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"tcp"));
    let upgrade = request.extensions_mut().remove::<OnUpgrade>().filter(|_| asks_for_tcp);
    let upgrade =
        upgrade.ok_or_else(|| Error::invalid("this is no upgrade; send `Connection: Upgrade` and `Upgrade: tcp`"))?;
    let tunnel = target.awake(|sandbox| async move { sandbox.tunnel(port.get()).await }).await?;
    // So a stream that is cut never looks whole, even if this server is killed.
    if let Some(socket) = &tcp.0 {
        abort(socket);
    }
    tokio::spawn(async move {
        if let Err(error) = relay(upgrade, tunnel, tcp).await {
            debug!(%error, "a tunnel has broken");
        }
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "Upgrade"), (UPGRADE, "tcp")]).into_response())
}

async fn relay(upgrade: OnUpgrade, tunnel: Tunnel, tcp: Tcp) -> anyhow::Result<()> {
    let joined = tunnel.join(TokioIo::new(upgrade.await?)).await;
    match &tcp.0 {
        Some(socket) if joined.is_ok() => close_cleanly(socket),
        Some(socket) => settle(socket).await,
        None => {}
    }
    joined.map_err(|close| anyhow::anyhow!("{close}"))
}
