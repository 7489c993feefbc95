"""Writes a process's input, over as many connections as it takes."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping, Set

from .._errors import BerthError, Cut, protocol_error
from .._seam_async import AsyncSource, can_read, items, sleep
from .._wire import BYTES_TYPE, Bytes, Request, query
from .caller import AsyncCaller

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


async def blocks(source: AsyncSource) -> AsyncIterator[memoryview]:
    if isinstance(source, (bytes, bytearray, memoryview, str)):
        if source:
            yield as_bytes(source)
        return
    async for item in items(source):
        if len(item):
            yield as_bytes(item)


class AsyncInputWriter:
    """Sends bytes from `offset` on. The process gets each of them once."""

    def __init__(self, caller: AsyncCaller, path: str, offset: int = 0) -> None:
        self._caller = caller
        self._path = f"{path}/input"
        self._offset = offset

    async def seek_to_end(self) -> None:
        self._offset = await self._post_until_answered(self._question())

    async def end(self) -> None:
        await self._post_until_answered(Request("POST", self._path + query(end=True), BYTES_TYPE))

    async def write(self, data: memoryview) -> None:
        """Returns once the guest has all. After a cut it asks how much arrived, and sends only the rest."""
        goal = self._offset + len(data)
        patience = self._caller.patience()
        was_cut = False
        while self._offset < goal:
            try:
                if was_cut:
                    arrived = await self._ask_offset()
                    patience.answered()
                    if arrived > self._offset:
                        patience.progressed()
                    self._offset = min(arrived, goal)
                if self._offset < goal:
                    await self._send(data[self._offset - goal :])
            except BerthError as error:
                await sleep(patience.delay_after(error))
                was_cut = True

    async def _send(self, data: memoryview) -> None:
        await self._post(Request("POST", self._path + query(offset=self._offset), BYTES_TYPE, data))
        self._offset += len(data)

    async def _ask_offset(self) -> int:
        arrived = await self._post(self._question())
        if arrived < self._offset:
            raise protocol_error(f"the process had {self._offset} bytes of input, and now has {arrived}")
        return arrived

    def _question(self) -> Request:
        return Request("POST", self._path, BYTES_TYPE)

    async def _post_until_answered(self, request: Request) -> int:
        patience = self._caller.patience()
        while True:
            try:
                return await self._post(request)
            except BerthError as error:
                await sleep(patience.delay_after(error))

    async def _post(self, request: Request) -> int:
        """The request that reaches the guest last takes over, and that can be one that was cut earlier.

        So each cut excuses one `input_busy`. Any other means that there is a second writer.
        """
        strays = self._caller.strays
        try:
            offset: int = (await self._caller.call_once(request))["offset"]
        except BerthError as error:
            count = strays.get(self._path, 0)
            if isinstance(error, Cut):
                strays[self._path] = count + 1
            elif error.code == "input_busy" and count > 0:
                strays[self._path] = count - 1
                raise Cut("a request that was cut earlier has taken over the input") from error
            raise
        return offset
