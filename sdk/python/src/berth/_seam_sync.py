"""All that the blocking form does differently. `_seam_async` has the same names for asyncio."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Iterable, Iterator
from typing import IO, Any, Callable, TypeVar, Union

from ._endpoint import Endpoint
from ._wire import Bytes

T = TypeVar("T")

BLOCK_SIZE = 1 << 20

Source = Union[Bytes, str, IO[bytes], IO[str], Iterable[Union[bytes, str]]]
Tunnel = socket.socket
Lock = threading.Lock


class Stream:
    """A connected socket."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected

    def send(self, data: Bytes) -> None:
        self._set_timeout(None)
        self._socket.sendall(data)

    def receive(self, into: memoryview, timeout: float | None) -> int:
        self._set_timeout(timeout)
        return self._socket.recv_into(into)

    def close(self) -> None:
        self._socket.close()

    def into_tunnel(self) -> Tunnel:
        self._set_timeout(None)
        return self._socket

    def _set_timeout(self, timeout: float | None) -> None:
        if timeout != self._socket.gettimeout():
            self._socket.settimeout(timeout)


def open_stream(endpoint: Endpoint, *, may_stall: bool = False) -> Stream:
    connected = endpoint.dial(may_stall=may_stall)
    if endpoint.tls is None:
        return Stream(connected)
    try:
        return Stream(endpoint.tls.wrap_socket(connected, server_hostname=endpoint.host))
    except OSError as error:
        connected.close()
        raise endpoint.handshake_failure(error) from error


def open_tunnel_stream(endpoint: Endpoint) -> Stream:
    return open_stream(endpoint, may_stall=True)


class Background:
    """Work that goes on beside the caller's. A thread cannot be cancelled, so the work has to notice its end."""

    def __init__(self, work: Callable[[], None]) -> None:
        threading.Thread(target=work, name="berth input", daemon=True).start()

    def cancel(self) -> None:
        pass


def sleep(seconds: float) -> None:
    time.sleep(seconds)


def blocking(function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


def notify(callback: Callable[[T], object], value: T) -> None:
    callback(value)


def can_read(source: object) -> bool:
    return isinstance(source, (memoryview, Iterable)) or hasattr(source, "read")


def items(source: Any) -> Iterator[bytes | str]:
    """The blocks of a file as they become ready, or the items of an iterable."""
    read = getattr(source, "read1", None) or getattr(source, "read", None)
    if read is None:
        yield from source
        return
    while block := read(BLOCK_SIZE):
        yield block
