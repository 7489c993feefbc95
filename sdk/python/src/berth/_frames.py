"""Splits a process's output into its frames, with no I/O."""

from __future__ import annotations

import struct

ACCEPT_FRAMES = "Accept: application/vnd.berth.frames\r\n"

STDOUT = 1
STDERR = 2
EVENT = 3

_HEADER = struct.Struct(">BI")


class FrameSplitter:
    """Gives output as soon as any of it has arrived, and an event once it is whole."""

    def __init__(self) -> None:
        self._header = b""
        self._event = b""
        self._kind = 0
        self._left = 0

    def feed(self, data: memoryview) -> list[tuple[int, memoryview]]:
        """The kinds and payloads in these bytes. Output is not copied."""
        frames = []
        while data:
            if not self._left:
                data = self._take_header(data)
                continue
            payload, data = data[: self._left], data[self._left :]
            self._left -= len(payload)
            if self._kind != EVENT:
                frames.append((self._kind, payload))
            elif self._left:
                self._event += payload
            else:
                frames.append((EVENT, memoryview(self._event + payload)))
                self._event = b""
        return frames

    def _take_header(self, data: memoryview) -> memoryview:
        missing = _HEADER.size - len(self._header)
        self._header += data[:missing]
        if len(self._header) == _HEADER.size:
            self._kind, self._left = _HEADER.unpack(self._header)
            self._header = b""
        return data[missing:]
