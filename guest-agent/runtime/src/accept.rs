//! The one accept loop. A passing error never ends it, and a lasting one never goes unreported.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{SockFlag, accept4};
use tokio::io::Interest;

use crate::fd::Fd;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const UNKNOWN_IN_A_ROW: u32 = 10;

/// Listens with the longest queue that the kernel allows, for bursts of connections.
pub fn listen_tcp(address: std::net::SocketAddr) -> io::Result<std::net::TcpListener> {
    let listener = std::net::TcpListener::bind(address)?;
    nix::sys::socket::listen(&listener, nix::sys::socket::Backlog::MAXCONN)?;
    Ok(listener)
}

/// The next connection on `listener`, non-blocking.
pub async fn connection(listener: &Fd) -> io::Result<OwnedFd> {
    let accept = |fd: &OwnedFd| Ok(accept4(fd.as_raw_fd(), SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC)?);
    let fd = listener.when(Interest::READABLE, accept).await?;
    // SAFETY: `accept4` has just returned this descriptor, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Hands each connection on `listener` to `serve`. Returns only if the listener is broken for good.
pub async fn serve(listener: &Fd, serve: impl FnMut(Fd)) -> io::Error {
    run(|| async { Fd::from_nonblocking(connection(listener).await?) }, serve).await
}

/// As [`serve`], for any source of connections.
pub async fn run<T, F>(mut accept: impl FnMut() -> F, mut serve: impl FnMut(T)) -> io::Error
where
    F: Future<Output = io::Result<T>>,
{
    let (mut pause, mut unknown) = (FIRST_PAUSE, 0);
    loop {
        let error = match accept().await {
            Ok(connection) => {
                (pause, unknown) = (FIRST_PAUSE, 0);
                serve(connection);
                continue;
            }
            Err(error) => error,
        };
        match Errno::from_raw(error.raw_os_error().unwrap_or(0)) {
            Errno::EBADF | Errno::EINVAL | Errno::ENOTSOCK => return error,
            Errno::EMFILE | Errno::ENFILE | Errno::ENOBUFS | Errno::ENOMEM | Errno::ENOSR | Errno::ENOSPC => {
                tracing::warn!(%error, ?pause, "cannot accept a connection for now");
                unknown = 0;
                tokio::time::sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
            // accept(2) passes on the fate of the one connection.
            Errno::ECONNABORTED
            | Errno::ECONNRESET
            | Errno::EINTR
            | Errno::EAGAIN
            | Errno::EPERM
            | Errno::EPROTO
            | Errno::ENETDOWN
            | Errno::ENOPROTOOPT
            | Errno::EHOSTDOWN
            | Errno::ENONET
            | Errno::EHOSTUNREACH
            | Errno::EOPNOTSUPP
            | Errno::ENETUNREACH
            | Errno::ETIMEDOUT
            | Errno::ESOCKTNOSUPPORT
            | Errno::EPROTONOSUPPORT => {
                unknown = 0;
                tokio::task::yield_now().await;
            }
            _ => {
                tracing::warn!(%error, "cannot accept a connection");
                unknown += 1;
                if unknown == UNKNOWN_IN_A_ROW {
                    return error;
                }
                tokio::time::sleep(FIRST_PAUSE).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    /// Plays `script` and then `EBADF`; returns the last error and when each attempt was made.
    async fn play(script: Vec<Result<(), Errno>>) -> (Errno, Vec<u128>) {
        let (start, mut times, mut script) = (Instant::now(), Vec::new(), script.into_iter());
        let accept = || {
            times.push(start.elapsed().as_millis());
            std::future::ready(script.next().unwrap_or(Err(Errno::EBADF)).map_err(io::Error::from))
        };
        let error = run(accept, |()| {}).await;
        (Errno::from_raw(error.raw_os_error().unwrap()), times)
    }

    #[tokio::test(start_paused = true)]
    async fn a_shortage_backs_off_to_five_seconds_and_starts_over_after_a_success() {
        let script = [vec![Err(Errno::EMFILE); 8], vec![Ok(()), Err(Errno::ENFILE)]].concat();
        let (_, times) = play(script).await;
        let pauses: Vec<_> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
        assert_eq!(pauses, [100, 200, 400, 800, 1600, 3200, 5000, 5000, 0, 100]);
    }

    #[tokio::test(start_paused = true)]
    async fn passing_errors_never_end_it() {
        for errno in [Errno::ECONNABORTED, Errno::EPROTO, Errno::ENOMEM, Errno::EHOSTUNREACH] {
            let (last, times) = play(vec![Err(errno); 1000]).await;
            assert_eq!((last, times.len()), (Errno::EBADF, 1001));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_broken_listener_ends_it_at_once() {
        for errno in [Errno::EBADF, Errno::EINVAL, Errno::ENOTSOCK] {
            assert_eq!(play(vec![Err(errno), Ok(())]).await, (errno, vec![0]));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_ten_unknown_errors_in_a_row_end_it() {
        let nine = vec![Err(Errno::EDOM); 9];
        assert_eq!(play([nine.clone(), vec![Ok(())], nine].concat()).await.0, Errno::EBADF);
        assert_eq!(play(vec![Err(Errno::EDOM); 10]).await.0, Errno::EDOM);
    }
}
