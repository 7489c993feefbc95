# Generated from _async/input.py by generate_sync.py. Do not edit.
"""Writes a process's input, over as many connections as it takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Set

from .._errors import BerthError, Cut, protocol_error
from .._seam_sync import Source, can_read, items, sleep
from .._wire import BYTES_TYPE, Bytes, Request, query
from .caller import Caller

ENDED_CODES = ("input_closed", "process_ended")


def check_source(name: str, source: object) -> None:
    """Refuses what is no data, as far as that shows without reading it."""
    if isinstance(source, (list, tuple)):
        for item in source:
            if not isinstance(item, (bytes, bytearray, memoryview, str)):
                raise TypeError(f"{name} has an item of type {type(item).__name__}; give items of bytes or str")
    elif isinstance(source, (Mapping, Set)) or not can_read(source):
        remedy = "give bytes, a str (such as from json.dumps), an open file, or an iterable of bytes or str"
        raise TypeError(f"{name} cannot be of type {type(source).__name__}; {remedy}")


def as_bytes(data: Bytes | str) -> memoryview:
    return memoryview(data.encode() if isinstance(data, str) else data).cast("B")


def blocks(source: Source) -> Iterator[memoryview]:
    if isinstance(source, (bytes, bytearray, memoryview, str)):
        if source:
            yield as_bytes(source)
        return
    for item in items(source):
        if len(item):
            yield as_bytes(item)


class InputWriter:
    """Sends bytes from `offset` on. The process gets each of them once."""

    def __init__(self, caller: Caller, path: str, offset: int = 0) -> None:
        self._caller = caller
        self._path = f"{path}/input"
        self._offset = offset

    def seek_to_end(self) -> None:
        self._offset = self._post_until_answered(self._question())

    def end(self) -> None:
        self._post_until_answered(Request("POST", self._path + query(end=True), BYTES_TYPE))

    def write(self, data: memoryview) -> None:
        """Returns once the guest has all. After a cut it asks how much arrived, and sends only the rest."""
        goal = self._offset + len(data)
        patience = self._caller.patience()
        was_cut = False
        while self._offset < goal:
            try:
                if was_cut:
                    arrived = self._ask_offset()
                    patience.answered()
                    if arrived > self._offset:
                        patience.progressed()
                    self._offset = min(arrived, goal)
                if self._offset < goal:
                    self._send(data[self._offset - goal :])
            except BerthError as error:
                sleep(patience.delay_after(error))
                was_cut = True

    def _send(self, data: memoryview) -> None:
        self._post(Request("POST", self._path + query(offset=self._offset), BYTES_TYPE, data))
        self._offset += len(data)

    def _ask_offset(self) -> int:
        arrived = self._post(self._question())
        if arrived < self._offset:
            raise protocol_error(f"the process had {self._offset} bytes of input, and now has {arrived}")
        return arrived

    def _question(self) -> Request:
        return Request("POST", self._path, BYTES_TYPE)

    def _post_until_answered(self, request: Request) -> int:
        patience = self._caller.patience()
        while True:
            try:
                return self._post(request)
            except BerthError as error:
                sleep(patience.delay_after(error))

    def _post(self, request: Request) -> int:
        """The request that reaches the guest last takes over, and that can be one that was cut earlier.

        So each cut excuses one `input_busy`. Any other means that there is a second writer.
        """
        strays = self._caller.strays
        try:
            offset: int = (self._caller.call_once(request))["offset"]
        except BerthError as error:
            count = strays.get(self._path, 0)
            if isinstance(error, Cut):
                strays[self._path] = count + 1
            elif error.code == "input_busy" and count > 0:
                strays[self._path] = count - 1
                raise Cut("a request that was cut earlier has taken over the input") from error
            raise
        return offset
