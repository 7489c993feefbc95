"""Where the server is, and how a socket gets there. Proxy variables play no part."""

from __future__ import annotations

import ipaddress
import os
import socket
import ssl
from urllib.parse import urlsplit

from ._errors import BerthError, Cut, NoConnectionError
from ._server import PrivateServer, private_server

CONNECT_TIMEOUT = 10.0

# These notice a vanished peer in about 25 s. Each system has only some of them.
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 10,
    "TCP_KEEPALIVE": 10,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 3,
}
_UNACKNOWLEDGED_MILLIS = 30_000


class Endpoint:
    """A server's address with its credentials. Without a URL it is the private server."""

    def __init__(self, url: str | None, api_key: str | None, ca_file: str | os.PathLike[str] | None) -> None:
        self.name = url or "the private berth api"
        self.host = ""
        self.tls: ssl.SSLContext | None = None
        self.is_local = True
        self.prefix = "/v1"
        self.headers = "Host: berth\r\n"
        self._port = 0
        self._socket_path = ""
        self._server: PrivateServer | None = None
        self._was_reached = False

        if url is None:
            self._server = private_server()
        elif url.startswith("unix:///"):
            self._socket_path = url.removeprefix("unix://")
        else:
            self._use_tcp(url, ca_file)
        if url is not None and api_key:
            self.headers += _authorization(api_key)

    def _use_tcp(self, url: str, ca_file: str | os.PathLike[str] | None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            remedy = "write http://HOST:PORT, https://HOST:PORT or unix:///PATH"
            raise BerthError("the server's URL cannot be used", "invalid_argument", remedy)
        if parts.scheme == "https":
            self.tls = ssl.create_default_context(cafile=ca_file)
        self.host = parts.hostname
        self._port = parts.port or (443 if self.tls else 80)
        self.is_local = _is_loopback(self.host)
        self.prefix = parts.path.rstrip("/").removesuffix("/v1") + "/v1"
        self.headers = f"Host: {parts.netloc}\r\n"

    def dial(self, *, may_stall: bool = False) -> socket.socket:
        """Blocks until it has a connected socket, without TLS. `may_stall` lets the peer read nothing for long."""
        socket_path = self._server.socket_path() if self._server else self._socket_path
        try:
            connected = _dial_unix(socket_path) if socket_path else _dial_tcp(self.host, self._port, may_stall)
        except OSError as error:
            if self._was_reached:
                raise Cut(f"cannot connect: {error}") from error
            raise self._unreachable(error, "check BERTH_URL, and that `berth api` runs there") from error
        self._was_reached = True
        return connected

    def handshake_failure(self, error: OSError) -> BerthError:
        """A handshake that was cut is worth another try, and one that was refused is not."""
        was_cut = isinstance(error, (ssl.SSLEOFError, ssl.SSLSyscallError, ssl.SSLZeroReturnError))
        if was_cut or not isinstance(error, ssl.SSLError):
            return Cut(f"the TLS handshake failed: {error}")
        return self._unreachable(error, "check the URL, and give ca_file for a private authority")

    def _unreachable(self, error: OSError, remedy: str) -> NoConnectionError:
        return NoConnectionError(f"cannot connect to {self.name}: {error}", "no_connection", remedy)


def _authorization(api_key: str) -> str:
    key = api_key.removeprefix("\ufeff").strip()
    if not key.isprintable():
        raise BerthError("the API key has a control character", "invalid_argument", "check BERTH_API_KEY")
    return f"Authorization: Bearer {key}\r\n"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _dial_unix(path: str) -> socket.socket:
    unix = socket.socket(socket.AF_UNIX)
    try:
        # With a timeout, a full backlog would refuse rather than wait.
        unix.settimeout(None)
        unix.connect(path)
    except BaseException:
        unix.close()
        raise
    return unix


def _dial_tcp(host: str, port: int, may_stall: bool) -> socket.socket:
    tcp = socket.create_connection((host, port), CONNECT_TIMEOUT)
    # Keepalive probes wait for unacknowledged bytes, so those need a limit of their own.
    options = _TCP_OPTIONS if may_stall else {**_TCP_OPTIONS, "TCP_USER_TIMEOUT": _UNACKNOWLEDGED_MILLIS}
    try:
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in options.items():
            if hasattr(socket, name):
                tcp.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    except BaseException:
        tcp.close()
        raise
    return tcp
