"""Reads a process's output, over as many connections as it takes."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any, Callable

from .._errors import BerthError, Cut, OutputGoneError, protocol_error
from .._frames import ACCEPT_FRAMES, EVENT, STDERR, STDOUT, FrameSplitter
from .._log import log
from .._patience import SILENCE
from .._results import ExitStatus, StreamName, exit_status
from .._seam_async import sleep
from .._wire import JSON_TYPE, Request, from_json, query, to_json
from .caller import AsyncCaller
from .connection import AsyncConnection

# The server gives a guest 60 s to answer, and its verdict says more than a timeout here would.
_SILENCE_BEFORE_ATTACHING = 70.0
_STREAMS: dict[int, StreamName] = {STDOUT: "stdout", STDERR: "stderr"}


class AsyncOutputReader:
    """Follows one process from the given offsets, or if `stdout` is None from the oldest bytes that are kept."""

    def __init__(self, caller: AsyncCaller, path: str, stdout: int | None, stderr: int, follow: bool) -> None:
        self.status: ExitStatus | None = None
        self.on_event: Callable[[], None] | None = None
        self._caller = caller
        self._path = path
        self._wanted = {"stdout": stdout, "stderr": None if stdout is None else stderr}
        self._offsets: dict[StreamName, int] = {}
        self._follow = follow
        self._start: Request | None = None
        self._has_ended = False
        self._patience = caller.patience()

    def start_with(self, command: dict[str, Any]) -> None:
        """Asks for this command to be run, until the server says that it has been."""
        self._start = Request("POST", "/run", ACCEPT_FRAMES + JSON_TYPE, to_json(command), _SILENCE_BEFORE_ATTACHING)

    async def pieces(self) -> AsyncIterator[tuple[StreamName, int, memoryview]]:
        """Each byte once, with its stream and offset. A piece is valid until the next one."""
        while not self._has_ended:
            try:
                connection, _ = await self._caller.open(self._request())
            except BerthError as error:
                await sleep(self._patience.delay_after(error))
                continue
            connection.silence = SILENCE
            splitter = FrameSplitter()
            try:
                while not self._has_ended:
                    for kind, payload in splitter.feed(await _read_more(connection)):
                        if kind == EVENT:
                            self._take_event(from_json(payload))
                        else:
                            yield self._take_output(kind, payload)
                await _read_end(connection)
            except BerthError as error:
                await sleep(self._patience.delay_after(error))
            finally:
                self._caller.pool.give_back(connection)

    def _request(self) -> Request:
        if self._start is not None and not self._offsets:
            return self._start
        offsets = self._offsets or self._wanted
        parameters = query(stdout=offsets["stdout"], stderr=offsets["stderr"], follow=self._follow)
        return Request("GET", f"{self._path}/output{parameters}", ACCEPT_FRAMES, silence=_SILENCE_BEFORE_ATTACHING)

    def _take_output(self, kind: int, payload: memoryview) -> tuple[StreamName, int, memoryview]:
        stream = _STREAMS.get(kind)
        if stream is None or not self._offsets:
            raise protocol_error(f"the output has an unexpected frame of kind {kind}")
        offset = self._offsets[stream]
        self._offsets[stream] = offset + len(payload)
        self._patience.progressed()
        return stream, offset, payload

    def _take_event(self, fields: dict[str, Any]) -> None:
        event = fields["event"]
        if event == "attached":
            self._attach(fields)
        elif event == "exited":
            self.status = exit_status(fields)
            self._has_ended = True
        elif event == "caught_up":
            self._has_ended = True
        elif event == "error":
            raise self._caller.error(fields)
        if self.on_event is not None:
            self.on_event()

    def _attach(self, fields: dict[str, Any]) -> None:
        for stream in _STREAMS.values():
            wanted = self._offsets.get(stream, self._wanted[stream])
            if wanted is not None and fields[stream] != wanted:
                cause = f"{stream} is kept from byte {fields[stream]}, not from {wanted}"
                raise OutputGoneError(cause, "output_gone", "give the sandbox a larger keep_output")
            self._offsets[stream] = fields[stream]
        self._patience.answered()


async def _read_more(connection: AsyncConnection) -> memoryview:
    data = await connection.read()
    if not data:
        raise Cut("the output ended without a last event")
    return data


async def _read_end(connection: AsyncConnection) -> None:
    """Reads past the last event, which only serves to keep the connection."""
    try:
        await connection.read()
    except Cut as error:
        log.debug("a connection was cut after its last event: %s", error)
