# Generated from _async/pool.py by generate_sync.py. Do not edit.
"""Keeps connections open between requests."""

from __future__ import annotations

import weakref

from .._endpoint import Endpoint
from .._forks import watch_forks
from .._seam_sync import open_stream
from .connection import Connection

_MOST_IDLE = 16


class Pool:
    """Threads can share it without a lock, because a list's `pop` and `append` are atomic."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._idle: list[Connection] = []
        weakref.finalize(self, _close_all, self._idle)
        watch_forks(self)

    def take(self) -> Connection:
        return _pop(self._idle) or Connection(open_stream(self.endpoint))

    def give_back(self, connection: Connection) -> None:
        if connection.is_reusable and len(self._idle) < _MOST_IDLE:
            self._idle.append(connection)
        else:
            connection.close()

    def close(self) -> None:
        """Closes the idle connections. The pool stays usable."""
        _close_all(self._idle)

    def after_fork(self) -> None:
        self.close()


def _pop(idle: list[Connection]) -> Connection | None:
    try:
        return idle.pop()
    except IndexError:
        return None


def _close_all(idle: list[Connection]) -> None:
    while connection := _pop(idle):
        connection.close()
