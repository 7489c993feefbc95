"""Keeps connections open between requests."""

from __future__ import annotations

import weakref

from .._endpoint import Endpoint
from .._forks import watch_forks
from .._seam_async import open_stream
from .connection import AsyncConnection

_MOST_IDLE = 16


class AsyncPool:
    """Threads can share it without a lock, because a list's `pop` and `append` are atomic."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._idle: list[AsyncConnection] = []
        weakref.finalize(self, _close_all, self._idle)
        watch_forks(self)

    async def take(self) -> AsyncConnection:
        return _pop(self._idle) or AsyncConnection(await open_stream(self.endpoint))

    def give_back(self, connection: AsyncConnection) -> None:
        if connection.is_reusable and len(self._idle) < _MOST_IDLE:
            self._idle.append(connection)
        else:
            connection.close()

    def close(self) -> None:
        """Closes the idle connections. The pool stays usable."""
        _close_all(self._idle)

    def after_fork(self) -> None:
        self.close()


def _pop(idle: list[AsyncConnection]) -> AsyncConnection | None:
    try:
        return idle.pop()
    except IndexError:
        return None


def _close_all(idle: list[AsyncConnection]) -> None:
    while connection := _pop(idle):
        connection.close()
