"""A handle on a process in a sandbox."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator
from signal import Signals
from time import monotonic

from .._errors import BerthError, SandboxLostError, WaitTimeoutError
from .._log import log
from .._patience import SILENCE
from .._records import ProcessInfo
from .._results import Chunk, ExitStatus, exit_status
from .._seam_async import AsyncLock, AsyncSource, sleep
from .._wire import Request, escape, query
from .caller import AsyncCaller
from .input import ENDED_CODES, AsyncInputWriter, blocks, check_source
from .output import AsyncOutputReader

_LONGEST_POLL = 10.0


class AsyncProcess:
    """Made by a sandbox's `spawn` or `process`. The process depends on no handle and no connection."""

    def __init__(self, caller: AsyncCaller, id: str) -> None:
        self.id = id
        self._caller = caller
        self._path = f"/processes/{escape(id)}"
        self._input_lock = AsyncLock()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    async def info(self) -> ProcessInfo:
        return ProcessInfo(await self._caller.get(self._path))

    async def output(self, stdout: int | None = 0, stderr: int = 0, follow: bool = True) -> AsyncIterator[Chunk]:
        """Its output from these offsets until it exits, or without `follow` up to now.

        With `stdout=None`, both streams begin at the oldest byte that is kept.
        """
        reader = AsyncOutputReader(self._caller, self._path, stdout, stderr, follow)
        async for stream, offset, data in reader.pieces():
            yield Chunk(stream, offset, data.tobytes())

    async def wait(self, timeout: float | None = None) -> ExitStatus:
        """Waits for its end. After `timeout` seconds it raises `WaitTimeoutError`, and the process runs on."""
        info = await self._poll_until(math.inf if timeout is None else monotonic() + timeout)
        if info.state == "running":
            raise WaitTimeoutError(f"the process {self.id} still runs after {timeout:g} s", "wait_timeout")
        if info.state == "lost":
            raise SandboxLostError(f"the sandbox ended before the process {self.id} did", "process_lost")
        return exit_status(vars(info))

    async def write(self, data: AsyncSource) -> None:
        """Adds to its input, and returns once the guest has all. It must have been spawned with `stdin=True`."""
        check_source("data", data)
        async with self._input_lock:
            writer = AsyncInputWriter(self._caller, self._path)
            # Another handle may have written since this one did, and bytes sent at an old offset would be skipped.
            await writer.seek_to_end()
            async for block in blocks(data):
                await writer.write(block)

    async def close_input(self) -> None:
        """Ends its input, unless that has ended."""
        async with self._input_lock:
            try:
                await AsyncInputWriter(self._caller, self._path).end()
            except BerthError as error:
                if error.code not in ENDED_CODES:
                    raise
                log.debug("the input of %s had ended already: %s", self.id, error)

    async def signal(self, signal: str | int = "TERM", *, tree: bool = False) -> None:
        """Signals its group, or with `tree` all that it has started. A plain number is Linux's."""
        name = signal.name.removeprefix("SIG") if isinstance(signal, Signals) else str(signal)
        await self._caller.change("POST", f"{self._path}/signal", {"signal": name, "tree": tree})

    async def kill(self) -> None:
        """Kills it and all that it has started, unless they have ended. Its status and output stay."""
        try:
            await self.signal("KILL", tree=True)
        except BerthError as error:
            if error.code != "process_ended":
                raise
            log.debug("%s had ended already: %s", self.id, error)

    async def resize(self, rows: int, columns: int) -> None:
        await self._caller.change("POST", f"{self._path}/resize", {"rows": rows, "columns": columns})

    async def remove(self) -> None:
        """Kills it, forgets it and frees its id."""
        await self._caller.change("DELETE", self._path)

    async def _poll_until(self, deadline: float) -> ProcessInfo:
        patience = self._caller.patience()
        was_cut = False
        while True:
            # After a cut, a quick answer shows that the server is there.
            seconds = 0 if was_cut else max(0, min(deadline - monotonic(), _LONGEST_POLL))
            request = Request("GET", f"{self._path}/wait{query(timeout=f'{seconds:.3f}')}", silence=seconds + SILENCE)
            try:
                info = ProcessInfo(await self._caller.call_once(request))
            except BerthError as error:
                await sleep(patience.delay_after(error))
                was_cut = True
                continue
            if info.state != "running" or monotonic() >= deadline:
                return info
            patience.answered()
            was_cut = False
