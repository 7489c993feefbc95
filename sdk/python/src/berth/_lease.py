"""Keeps a sandbox alive for as long as this script is."""

from __future__ import annotations

import os
import threading

from ._endpoint import Endpoint
from ._errors import BerthError, SandboxNotFoundError
from ._log import log
from ._sync.caller import Caller
from ._sync.pool import Pool
from ._wire import JSON_TYPE, Request, to_json

_LOCAL_SECONDS = 12.0
_REMOTE_SECONDS = 60.0
_RENEWALS_FOR_EACH_LEASE = 4


def lease_seconds(endpoint: Endpoint, chosen: float | None) -> float:
    if chosen is not None:
        return chosen
    return _LOCAL_SECONDS if endpoint.is_local else _REMOTE_SECONDS


def lease_request(seconds: float, silence: float | None = None) -> Request:
    return Request("PUT", "/lease", JSON_TYPE, to_json({"seconds": seconds}), silence)


class Renewer:
    """Renews a lease from a daemon thread, so a busy script or a blocked event loop does not lose it."""

    def __init__(self, endpoint: Endpoint, name: str, id: str, seconds: float) -> None:
        self._name = name
        self._interval = seconds / _RENEWALS_FOR_EACH_LEASE
        self._request = lease_request(seconds, silence=seconds / 2)
        self._pool = Pool(endpoint)
        self._caller = Caller(self._pool, retry_timeout=self._interval).for_sandbox(name, id)
        self._stopped = threading.Event()
        self._pid = os.getpid()
        threading.Thread(target=self._renew_until_stopped, name=f"berth lease of {name}", daemon=True).start()

    @property
    def is_inherited(self) -> bool:
        """Whether this is the child of an `os.fork`, where the lease is still the parent's."""
        return os.getpid() != self._pid

    def stop(self) -> None:
        self._stopped.set()

    def _renew_until_stopped(self) -> None:
        pause = self._interval
        while not self._stopped.wait(pause):
            try:
                self._caller.call(self._request)
                pause = self._interval
            except SandboxNotFoundError as error:
                log.debug("the lease of %s has ended: %s", self._name, error)
                break
            except BerthError as error:
                report = log.debug if self._stopped.is_set() else log.warning
                report("cannot renew the lease of %s: %s", self._name, error)
                pause = self._interval / 3
        self._pool.close()
