# Generated from _async/watch.py by generate_sync.py. Do not edit.
"""Follows the changes to a guest's files."""

from __future__ import annotations

from typing import Any

from .._errors import BerthError, Cut
from .._patience import SILENCE
from .._records import FileChange
from .._seam_sync import sleep
from .._wire import Request
from .caller import Caller
from .lines import Lines


class Watch:
    """An iterator of changes, to be closed or used in `with`. After a cut it gives an `overflow` and goes on."""

    def __init__(self, caller: Caller, path: str) -> None:
        self._lines = Lines(caller, Request("GET", path, silence=SILENCE))
        self._patience = caller.patience()
        self._is_closed = False

    def _begin(self) -> Watch:
        """Returns once no change can be missed: the first event is `watching`."""
        self._next_event()
        return self

    def close(self) -> None:
        self._is_closed = True
        self._lines.close()

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Watch:
        return self

    def __next__(self) -> FileChange:
        while not self._is_closed:
            fields = self._next_event()
            if fields["event"] == "watching":
                return FileChange({"event": "overflow"})
            self._patience.progressed()
            if fields["event"] != "keepalive":
                return FileChange(fields)
        raise StopIteration

    def _next_event(self) -> dict[str, Any]:
        while True:
            try:
                fields = self._lines.read()
                if fields is None:
                    raise Cut("the watch ended without a reason")
                self._patience.answered()
                return fields
            except BerthError as error:
                sleep(self._patience.delay_after(error))
