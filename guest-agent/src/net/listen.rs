//! A TCP listener of the agent's own.

use std::io;
use std::net::SocketAddr;

use berth_runtime::accept;
use berth_runtime::fd::Fd;
use berth_runtime::supervisor::Supervisor;
use nix::sys::socket::{setsockopt, sockopt};

/// Runs `handle` for each connection to `address`, in a task of its own.
pub fn serve<F>(
    supervisor: &Supervisor,
    address: SocketAddr,
    handle: impl Fn(Fd) -> F + Send + Sync + 'static,
) -> io::Result<()>
where
    F: Future<Output = ()> + Send + 'static,
{
    let listener = Fd::new(accept::listen_tcp(address)?)?;
    setsockopt(&listener, sockopt::TcpNoDelay, &true)?;
    let task = async move { accept::serve(&listener, |socket| _ = tokio::spawn(handle(socket))).await };
    supervisor.watch(format!("listener on {address}"), task);
    Ok(())
}
