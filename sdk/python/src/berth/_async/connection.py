"""A small HTTP/1.1 connection.

An exec costs the server so little that `http.client` or httpx would cost more than it does: they build an object
for each header and copy each block of a body several times. This one sends a small request with one system call,
reads into one buffer, and hands out views of that buffer.
"""

from __future__ import annotations

from .._errors import Cut, protocol_error
from .._log import log
from .._seam_async import AsyncStream, blocking
from .._wire import Bytes, FileBody, Head

_SMALL_BUFFER = 16 << 10
_LARGE_BUFFER = 512 << 10
_FILE_BLOCK = 1 << 20
_END = memoryview(b"")


class AsyncConnection:
    """One request at a time. A failure of the socket raises `Cut`.

    With `is_exact` it reads no byte ahead, so that its stream can be handed on after an upgrade.
    """

    def __init__(self, stream: AsyncStream, *, is_exact: bool = False) -> None:
        self.silence: float | None = None
        self._stream = stream
        self._is_exact = is_exact
        self._buffer = bytearray(_SMALL_BUFFER)
        self._view = memoryview(self._buffer)
        self._start = 0
        self._end = 0
        self._stays_open = True
        self._left = 0
        self._has_more_chunks = False

    @property
    def is_reusable(self) -> bool:
        return self._stays_open and not self._left and not self._has_more_chunks and self._start == self._end

    def close(self) -> None:
        self._stream.close()

    async def ask(self, lines: str, body: Bytes | FileBody) -> Head:
        """Sends the request line and headers in `lines`, and the body. Gives the head of the answer."""
        try:
            await self._send_request(lines, body)
        except Cut as error:
            log.debug("a request was cut, perhaps by a refusal that can still be read: %s", error)
            self._stays_open = False
        head = Head(await self._read_through(b"\r\n\r\n"))
        self._expect_body(head)
        return head

    async def read(self) -> memoryview:
        """Whatever has arrived of the body, valid until the next call. It is empty at the body's end."""
        if not self._left and self._has_more_chunks:
            await self._begin_chunk()
        if not self._left:
            return _END
        if self._start == self._end:
            await self._receive()
        start = self._start
        self._start = min(self._end, start + self._left)
        self._left -= self._start - start
        return self._view[start : self._start]

    async def _send_request(self, lines: str, body: Bytes | FileBody) -> None:
        if isinstance(body, FileBody):
            await self._send(f"{lines}Transfer-Encoding: chunked\r\n\r\n".encode())
            await self._send_file(body)
            return
        head = f"{lines}Content-Length: {len(body)}\r\n\r\n".encode()
        if len(body) <= _SMALL_BUFFER:
            await self._send(head + body)
        else:
            await self._send(head)
            await self._send(body)

    async def _send_file(self, body: FileBody) -> None:
        body.file.seek(body.start)
        while block := await blocking(body.file.read, _FILE_BLOCK):
            await self._send(b"%x\r\n%b\r\n" % (len(block), block))
        await self._send(b"0\r\n\r\n")

    async def _send(self, data: Bytes) -> None:
        try:
            await self._stream.send(data)
        except OSError as error:
            raise Cut(f"cannot send: {error}") from error

    def _expect_body(self, head: Head) -> None:
        if head.get(b"connection") == b"close":
            self._stays_open = False
        self._has_more_chunks = head.get(b"transfer-encoding") is not None
        if self._has_more_chunks or head.status in (101, 204):
            return
        length = head.get(b"content-length")
        if length is not None:
            self._left = _number(length, 10)
        elif head.status >= 300:
            self._stays_open = False
        else:
            raise protocol_error("the answer has no length, so its end would look like a cut")

    async def _begin_chunk(self) -> None:
        line = await self._read_through(b"\r\n")
        if line == b"\r\n":  # The end of the chunk before.
            line = await self._read_through(b"\r\n")
        self._left = _number(line.partition(b";")[0], 16)
        while not self._left and self._has_more_chunks:
            self._has_more_chunks = await self._read_through(b"\r\n") != b"\r\n"

    async def _read_through(self, mark: bytes) -> bytes:
        while (found := self._buffer.find(mark, self._start, self._end)) < 0:
            if self._end - self._start >= _SMALL_BUFFER:
                raise protocol_error("the answer has an endless line")
            await self._receive()
        start, self._start = self._start, found + len(mark)
        return self._view[start : self._start].tobytes()

    async def _receive(self) -> None:
        """Moves the few unread bytes to the front, and adds at least one."""
        unread = self._buffer[self._start : self._end]
        if self._end == len(self._buffer) == _SMALL_BUFFER:
            self._buffer = bytearray(_LARGE_BUFFER)
            self._view = memoryview(self._buffer)
        self._start, self._end = 0, len(unread)
        self._view[: self._end] = unread
        room = self._view[self._end :]
        try:
            count = await self._stream.receive(room[:1] if self._is_exact else room, self.silence)
        except OSError as error:
            raise Cut(f"cannot receive: {error}") from error
        if not count:
            raise Cut("the server closed the connection")
        self._end += count


def _number(text: bytes, base: int) -> int:
    try:
        number = int(text, base)
    except ValueError as error:
        raise protocol_error(f"the answer has the length {text[:40]!r}") from error
    if number < 0:
        raise protocol_error("the answer has a negative length")
    return number
