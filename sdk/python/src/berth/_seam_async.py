"""All that the asyncio form does differently. `_seam_sync` has the same names for blocking calls."""

from __future__ import annotations

import asyncio
import inspect
import socket
import ssl
from collections.abc import AsyncIterable, AsyncIterator, Coroutine, Iterable
from typing import Any, Callable, Protocol, TypeVar, Union

from ._endpoint import CONNECT_TIMEOUT, Endpoint
from ._log import log
from ._seam_sync import BLOCK_SIZE, Source
from ._wire import Bytes

T = TypeVar("T")

AsyncSource = Union[Source, AsyncIterable[Union[bytes, str]]]
AsyncTunnel = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_RECEIVES_FOR_EACH_TURN = 16
_TLS_BLOCK_SIZE = 1 << 16


class AsyncStream(Protocol):
    async def send(self, data: Bytes) -> None: ...

    async def receive(self, into: memoryview, timeout: float | None) -> int: ...

    def close(self) -> None: ...


class _PlainStream:
    """A bare socket. Unlike a transport it belongs to no event loop, so a client outlasts `asyncio.run`."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self._socket = connected
        self._receives = 0
        self._has_timed_out = False

    async def send(self, data: Bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self._socket, data)

    async def receive(self, into: memoryview, timeout: float | None) -> int:
        self._receives += 1
        if self._receives % _RECEIVES_FOR_EACH_TURN == 0:
            # A socket that always has data would never let another task run.
            await asyncio.sleep(0)
        loop = asyncio.get_running_loop()
        timer = None if timeout is None else loop.call_later(timeout, self._time_out)
        try:
            count = await loop.sock_recv_into(self._socket, into)
        finally:
            if timer is not None:
                timer.cancel()
        if self._has_timed_out:
            raise TimeoutError("timed out")
        return count

    def _time_out(self) -> None:
        """Wakes `receive`. `wait_for` would cost a task for each call, and can swallow a cancellation."""
        self._has_timed_out = True
        try:
            self._socket.shutdown(socket.SHUT_RDWR)
        except OSError as error:
            log.debug("a silent connection had ended already: %s", error)

    def close(self) -> None:
        self._socket.close()


class _TlsStream:
    def __init__(self, plain: _PlainStream, context: ssl.SSLContext, host: str) -> None:
        self._plain = plain
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._buffer = memoryview(bytearray(_TLS_BLOCK_SIZE))

    async def shake_hands(self) -> None:
        await self._drive(self._tls.do_handshake, CONNECT_TIMEOUT)

    async def send(self, data: Bytes) -> None:
        left = memoryview(data)
        while left:
            left = left[self._tls.write(left[:_TLS_BLOCK_SIZE]) :]
            await self._flush()

    async def receive(self, into: memoryview, timeout: float | None) -> int:
        data = await self._drive(lambda: self._tls.read(min(len(into), _TLS_BLOCK_SIZE)), timeout)
        into[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._plain.close()

    async def _drive(self, step: Callable[[], T], timeout: float | None) -> T:
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                await self._flush()
            count = await self._plain.receive(self._buffer, timeout)
            if not count:
                raise ConnectionResetError("the server closed the connection")
            self._incoming.write(self._buffer[:count])

    async def _flush(self) -> None:
        if self._outgoing.pending:
            await self._plain.send(self._outgoing.read())


class _TunnelStream:
    """asyncio's own streams, which the caller gets once the server has agreed."""

    def __init__(self, tunnel: AsyncTunnel) -> None:
        self._reader, self._writer = tunnel

    async def send(self, data: Bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()

    async def receive(self, into: memoryview, timeout: float | None) -> int:
        """A request for a tunnel has no timeout."""
        data = await self._reader.read(len(into))
        into[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._writer.close()

    def into_tunnel(self) -> AsyncTunnel:
        return self._reader, self._writer


async def open_stream(endpoint: Endpoint) -> AsyncStream:
    plain = _PlainStream(await blocking(endpoint.dial))
    if endpoint.tls is None:
        return plain
    secure = _TlsStream(plain, endpoint.tls, endpoint.host)
    try:
        await secure.shake_hands()
    except BaseException as error:
        plain.close()
        if isinstance(error, OSError):
            raise endpoint.handshake_failure(error) from error
        raise
    return secure


async def open_tunnel_stream(endpoint: Endpoint) -> _TunnelStream:
    connected = await blocking(lambda: endpoint.dial(may_stall=True))
    host = endpoint.host if endpoint.tls else None
    try:
        return _TunnelStream(await asyncio.open_connection(sock=connected, ssl=endpoint.tls, server_hostname=host))
    except OSError as error:
        raise endpoint.handshake_failure(error) from error


class AsyncLock:
    """Made on first use, because before Python 3.10 a lock belongs to the loop that is current when it is made."""

    _lock: asyncio.Lock | None = None

    async def __aenter__(self) -> None:
        self._lock = self._lock or asyncio.Lock()
        await self._lock.acquire()

    async def __aexit__(self, *exception: object) -> None:
        assert self._lock is not None
        self._lock.release()


class AsyncBackground:
    """Work that goes on beside the caller's."""

    def __init__(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._task = asyncio.create_task(work())

    def cancel(self) -> None:
        self._task.cancel()


async def sleep(seconds: float) -> None:
    await asyncio.sleep(seconds)


async def blocking(function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.to_thread(function, *arguments)


async def notify(callback: Callable[[T], object], value: T) -> None:
    result = callback(value)
    if inspect.isawaitable(result):
        await result


def can_read(source: object) -> bool:
    return isinstance(source, (memoryview, Iterable, AsyncIterable)) or hasattr(source, "read")


async def items(source: Any) -> AsyncIterator[bytes | str]:
    """The blocks of a file as they become ready, or the items of an iterable of either kind."""
    read = getattr(source, "read1", None) or getattr(source, "read", None)
    if inspect.iscoroutinefunction(read):
        while block := await read(BLOCK_SIZE):
            yield block
    elif isinstance(source, AsyncIterable):
        async for item in source:
            yield item
    elif read is not None:
        while block := await blocking(read, BLOCK_SIZE):
            yield block
    else:
        for item in source:
            yield item
