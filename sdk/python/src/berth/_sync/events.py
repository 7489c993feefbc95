# Generated from _async/events.py by generate_sync.py. Do not edit.
"""Reads a sandbox's events, each once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

from .._errors import BerthError
from .._patience import SILENCE
from .._records import Event
from .._seam_sync import sleep
from .._wire import Request, query
from .caller import Caller
from .lines import Lines


def read_events(caller: Caller, follow: bool) -> Iterator[Event]:
    """Every answer begins with the oldest event that is kept, so after a cut those that were given are skipped."""
    patience = caller.patience()
    last: Event | None = None
    is_repeating = False
    with closing(Lines(caller, Request("GET", f"/events{query(follow=follow)}", silence=SILENCE))) as lines:
        while True:
            try:
                fields = lines.read()
            except BerthError as error:
                sleep(patience.delay_after(error))
                is_repeating = True
                continue
            if fields is None:
                return
            patience.answered()
            event = Event(fields)
            if event.event == "keepalive":
                continue
            if is_repeating and last is not None and event.time <= last.time:
                is_repeating = event != last
                continue
            is_repeating = False
            last = event
            patience.progressed()
            yield event
