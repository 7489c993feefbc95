"""When to try again, and when to give up."""

from __future__ import annotations

from time import monotonic

from ._errors import BerthError, Cut, NoConnectionError
from ._log import log

SILENCE = 30.0
"""The server sends a keepalive every 10 s, so a stream that is silent for this long is dead."""

_FIRST_DELAY = 0.01
_LONGEST_DELAY = 1.0
_STEADY = 1.0
_PASSING_CODES = ("channel_lost", "disconnected")


class Patience:
    """Follows the tries of one call or stream. Its clock runs from the first failure since the last progress."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._failing_since: float | None = None
        self._answered_at: float | None = None
        self._delay = _FIRST_DELAY

    def progressed(self) -> None:
        self._failing_since = None

    def answered(self) -> None:
        """The server is there. If the connection now lasts a while, it was waiting for the guest, which is progress."""
        if self._answered_at is None:
            self._answered_at = monotonic()

    def delay_after(self, error: BerthError) -> float:
        """The seconds until the next try. Raises if there should be none."""
        if not isinstance(error, Cut) and error.code not in _PASSING_CODES:
            raise error
        log.debug("a try has failed: %s", error)
        now = monotonic()
        was_steady = self._answered_at is not None and now - self._answered_at >= _STEADY
        self._answered_at = None
        if was_steady or self._failing_since is None:
            self._failing_since = now
            self._delay = _FIRST_DELAY
            return 0
        if now - self._failing_since >= self._timeout:
            cause = f"no progress for {self._timeout:g} s: {error}"
            raise NoConnectionError(cause, "no_connection", "check the server and the network") from error
        self._delay = min(self._delay * 2, _LONGEST_DELAY)
        return self._delay
