# Generated from _async/client.py by generate_sync.py. Do not edit.
"""A server, and the choice of the default one."""

from __future__ import annotations

import os

from .._endpoint import Endpoint
from .._records import ServerInfo
from .caller import Caller
from .pool import Pool
from .stores import Images, Snapshots, Volumes


class Client:
    """One `berth api`. Threads and tasks can share it, and it connects on first use.

    `url` is `http://`, `https://` or `unix:///PATH`, by default from BERTH_URL. Without one, the bundled program is
    started, and ends with this script. `api_key` is by default from BERTH_API_KEY. `ca_file` replaces the system's
    authorities. A call or a stream that makes no progress for `retry_timeout` seconds raises `NoConnectionError`.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        *,
        retry_timeout: float = 60,
    ) -> None:
        url = url or os.environ.get("BERTH_URL") or None
        if api_key is None:
            api_key = os.environ.get("BERTH_API_KEY")
        self._caller = Caller(Pool(Endpoint(url, api_key, ca_file)), retry_timeout)
        self.images = Images(self._caller)
        self.volumes = Volumes(self._caller)
        self.snapshots = Snapshots(self._caller)

    def info(self) -> ServerInfo:
        return ServerInfo(self._caller.get("/info"))

    def close(self) -> None:
        """Closes its idle connections, and changes no sandbox."""
        self._caller.pool.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_defaults: dict[tuple[str | None, ...], Client] = {}


def caller_of(client: Client | None) -> Caller:
    """Without a client, that of the default one for the variables as they are now."""
    if client is None:
        settings = tuple(os.environ.get(name) for name in ("BERTH_URL", "BERTH_API_KEY", "BERTH_HOME"))
        client = _defaults.get(settings) or _defaults.setdefault(settings, Client())
    return client._caller
