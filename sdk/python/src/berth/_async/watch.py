"""Follows the changes to a guest's files."""

from __future__ import annotations

from typing import Any

from .._errors import BerthError, Cut
from .._patience import SILENCE
from .._records import FileChange
from .._seam_async import sleep
from .._wire import Request
from .caller import AsyncCaller
from .lines import AsyncLines


class AsyncWatch:
    """An iterator of changes, to be closed or used in `with`. After a cut it gives an `overflow` and goes on."""

    def __init__(self, caller: AsyncCaller, path: str) -> None:
        self._lines = AsyncLines(caller, Request("GET", path, silence=SILENCE))
        self._patience = caller.patience()
        self._is_closed = False

    async def _begin(self) -> AsyncWatch:
        """Returns once no change can be missed: the first event is `watching`."""
        await self._next_event()
        return self

    def close(self) -> None:
        self._is_closed = True
        self._lines.close()

    async def __aenter__(self) -> AsyncWatch:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __aiter__(self) -> AsyncWatch:
        return self

    async def __anext__(self) -> FileChange:
        while not self._is_closed:
            fields = await self._next_event()
            if fields["event"] == "watching":
                return FileChange({"event": "overflow"})
            self._patience.progressed()
            if fields["event"] != "keepalive":
                return FileChange(fields)
        raise StopAsyncIteration

    async def _next_event(self) -> dict[str, Any]:
        while True:
            try:
                fields = await self._lines.read()
                if fields is None:
                    raise Cut("the watch ended without a reason")
                self._patience.answered()
                return fields
            except BerthError as error:
                await sleep(self._patience.delay_after(error))
