"""The bytes of requests and answers, with no I/O."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple, Union
from urllib.parse import quote

from ._errors import protocol_error

JSON_TYPE = "Content-Type: application/json\r\n"
BYTES_TYPE = "Content-Type: application/octet-stream\r\n"
TAR_TYPE = "Content-Type: application/x-tar\r\n"

Bytes = Union[bytes, bytearray, memoryview]


class FileBody(NamedTuple):
    """A file that each try sends anew, from `start` to its end."""

    file: IO[bytes]
    start: int


class Request(NamedTuple):
    """Each of `headers` ends with CRLF. `silence` is how many seconds the server may say nothing."""

    method: str
    path: str
    headers: str = ""
    body: Bytes | FileBody = b""
    silence: float | None = None


class Head:
    """An answer's status and headers. These are looked up on demand, because most are never needed."""

    def __init__(self, raw: bytes) -> None:
        if not raw.startswith(b"HTTP/1.") or not raw[9:12].isdigit():
            raise protocol_error(f"the answer is not HTTP: {raw[:40]!r}")
        self.status = int(raw[9:12])
        self._raw = raw
        self._lowered = raw.lower()

    def get(self, name: bytes) -> bytes | None:
        """`name` is in lower case."""
        found = self._lowered.find(b"\r\n" + name + b":")
        if found < 0:
            return None
        start = found + len(name) + 3
        return self._raw[start : self._raw.index(b"\r\n", start)].strip()


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, (bytes, bytearray, memoryview)):
        return list(value)
    raise TypeError(f"berth takes no {type(value).__name__} here")


_encoder = json.JSONEncoder(separators=(",", ":"), default=_plain, allow_nan=False)
_decoder = json.JSONDecoder()


def to_json(value: object) -> bytes:
    return _encoder.encode(value).encode()


def from_json(data: Bytes) -> Any:
    try:
        return _decoder.raw_decode(str(data, "utf-8"))[0]
    except ValueError as error:
        raise protocol_error(f"the answer is not JSON: {bytes(data[:80])!r}") from error


def escape(text: str) -> str:
    """For one part of a path, or one value in a query."""
    return text if text.isascii() and text.isalnum() else quote(text, safe="")


def query(**parameters: object) -> str:
    """Leaves out None, and repeats the name for each item of a list."""
    pairs = []
    for name, value in parameters.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, bool):
                pairs.append(f"{name}={str(item).lower()}")
            elif item is not None:
                pairs.append(f"{name}={escape(str(item))}")
    return "?" + "&".join(pairs) if pairs else ""


def new_idempotency_key() -> str:
    return f"Idempotency-Key: {os.urandom(16).hex()}\r\n"
