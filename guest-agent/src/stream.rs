//! A channel that carries a plain byte stream or a flow of datagrams: a forwarded port, or a connection out of the guest.

use berth_protocol::Message;
use berth_runtime::fd::Fd;
use berth_runtime::link::Link;
use berth_runtime::relay::{Data, End, relay};
use berth_runtime::udp::Endpoint;

use crate::vsock_buffers::Window;

/// Accepts the channel and joins it to `socket`.
pub async fn join(link: &mut Link, socket: Fd) {
    if link.send(Message::Accepted).await.is_ok() {
        let window = Window::of(link);
        // Linux copies whatever is spliced to or from vsock.
        relay(socket, link, End::Guest, Data::Copied, |_, passing| window.note(&passing.frame)).await;
    }
}

pub async fn join_flow(link: &mut Link, endpoint: Endpoint) {
    if link.send(Message::Accepted).await.is_ok() {
        endpoint.relay(link, End::Guest, |_, _| {}).await;
    }
}
