# Generated from _async/lines.py by generate_sync.py. Do not edit.
"""Reads an answer in JSON lines."""

from __future__ import annotations

from collections import deque
from typing import Any

from .._wire import Request, from_json
from .caller import Caller
from .connection import Connection


class Lines:
    """Makes the request at the first `read`, and anew at the next one after a failure or the answer's end."""

    def __init__(self, caller: Caller, request: Request) -> None:
        self._caller = caller
        self._request = request
        self._connection: Connection | None = None
        self._lines: deque[bytes] = deque()
        self._unfinished = b""

    def read(self) -> dict[str, Any] | None:
        """The next object, or None at the end. An `error` event is raised."""
        try:
            fields = self._read_object()
        except BaseException:
            self.close()
            raise
        if fields is None:
            self.close()
        return fields

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            self._caller.pool.give_back(connection)
        self._lines.clear()
        self._unfinished = b""

    def _read_object(self) -> dict[str, Any] | None:
        if self._connection is None:
            self._connection, _ = self._caller.open(self._request)
        while not self._lines:
            data = self._connection.read()
            if not data:
                return None
            *lines, self._unfinished = (self._unfinished + data).split(b"\n")
            self._lines.extend(line for line in lines if line)
        fields: dict[str, Any] = from_json(self._lines.popleft())
        if fields.get("event") == "error":
            raise self._caller.error(fields)
        return fields
