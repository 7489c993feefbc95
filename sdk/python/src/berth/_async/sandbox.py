"""A handle on a sandbox."""

from __future__ import annotations

import builtins
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._errors import SandboxNotFoundError
from .._lease import Renewer, lease_request, lease_seconds
from .._log import log
from .._options import (
    Command,
    CreateOptions,
    UpdateOptions,
    command_body,
    create_body,
    given,
    terminal_size,
    update_body,
)
from .._records import ChannelInfo, Event, ImageInfo, ProcessInfo, SandboxInfo, SnapshotInfo, Stats
from .._results import RunResult
from .._seam_async import AsyncSource, AsyncTunnel
from .._wire import JSON_TYPE, Request, escape, query, to_json
from .caller import AsyncCaller
from .client import AsyncClient, caller_of
from .events import read_events
from .files import AsyncFiles
from .process import AsyncProcess
from .run import OutputCallback, run_command

if TYPE_CHECKING:
    from typing_extensions import Unpack


class AsyncSandbox:
    """A Linux microVM. A handle never reaches another sandbox that takes the name later.

    One from `create`, `fork` or `restore` outlives the script, unless it is used in `with`. Then it is removed at the
    block's end, or by itself `lease` seconds after the script's death: by default 12, or 60 on a remote server.
    `with` removes nothing that came from `connect` or `list`.
    """

    def __init__(self, server: AsyncCaller, fields: dict[str, Any], lease: float | None = None) -> None:
        self.name: str = fields["name"]
        self.id: str = fields["id"]
        self._server = server
        self._caller = server.for_sandbox(self.name, self.id)
        self._lease = lease
        self._renewer: Renewer | None = None
        self.files = AsyncFiles(self._caller)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @classmethod
    async def create(
        cls,
        image: str,
        *,
        lease: float | None = None,
        client: AsyncClient | None = None,
        **options: Unpack[CreateOptions],
    ) -> AsyncSandbox:
        """Returns once it runs. The image is pulled if it is missing."""
        body = create_body(image, options)
        server = caller_of(client)
        return await cls._make(server, server, "/sandboxes", body, lease)

    @classmethod
    async def restore(
        cls, snapshot: str, name: str | None = None, *, lease: float | None = None, client: AsyncClient | None = None
    ) -> AsyncSandbox:
        """Makes a new sandbox from a snapshot."""
        server = caller_of(client)
        return await cls._make(server, server, f"/snapshots/{escape(snapshot)}/restore", given(name=name), lease)

    @classmethod
    async def connect(cls, name: str, *, client: AsyncClient | None = None) -> AsyncSandbox:
        """Finds a sandbox in any state, and does not start it."""
        server = caller_of(client)
        return cls(server, await server.get(f"/sandboxes/{escape(name)}"))

    @classmethod
    async def list(
        cls, labels: Mapping[str, str | None] | None = None, *, client: AsyncClient | None = None
    ) -> builtins.list[AsyncSandbox]:
        """Those that have all of these labels, where None stands for any value."""
        server = caller_of(client)
        wanted = [key if value is None else f"{key}={value}" for key, value in (labels or {}).items()]
        return [cls(server, fields) for fields in await server.get(f"/sandboxes{query(label=wanted)}")]

    @classmethod
    async def _make(
        cls, server: AsyncCaller, maker: AsyncCaller, path: str, body: dict[str, Any], lease: float | None
    ) -> AsyncSandbox:
        """The sandbox is born with a lease, so it goes away if this script dies before it has the answer.

        That lease counts from the end of the boot, and so needs no renewal.
        """
        seconds = lease_seconds(server.pool.endpoint, lease)
        sandbox = cls(server, await maker.change("POST", path, {**body, "lease": seconds}), seconds)
        await sandbox._caller.call(Request("DELETE", "/lease"))
        return sandbox

    async def __aenter__(self) -> AsyncSandbox:
        if self._renewer is not None:
            raise RuntimeError(f"the sandbox {self.name} is in a `with` block already")
        if self._lease is None:
            return self
        self._renewer = Renewer(self._caller.pool.endpoint, self.name, self.id, self._lease)
        try:
            await self._caller.call(lease_request(self._lease))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        renewer, self._renewer = self._renewer, None
        if renewer is None or renewer.is_inherited:
            return
        renewer.stop()
        try:
            await self.remove()
        except SandboxNotFoundError as error:
            log.debug("%s was gone before the end of its block: %s", self.name, error)

    async def run(
        self,
        command: Command,
        *,
        stdin: AsyncSource | None = None,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        workdir: str | None = None,
        user: str | None = None,
        id: str | None = None,
        on_stdout: OutputCallback | None = None,
        on_stderr: OutputCallback | None = None,
    ) -> RunResult:
        """Runs a command to its end. A string goes to `/bin/sh -c`. Neither a status nor a timeout raises.

        A stream that has a callback goes there as bytes, and is not kept in the result. If the call is interrupted,
        the command is killed, unless it has an `id`: then the same call joins it again.
        """
        body = command_body(command, id, env, workdir, user, timeout)
        callbacks = {"stdout": on_stdout, "stderr": on_stderr}
        return await run_command(self._caller, body, stdin, callbacks, kill_if_abandoned=id is None)

    async def spawn(
        self,
        command: Command,
        *,
        stdin: bool = False,
        terminal: bool | tuple[int, int] | None = None,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        workdir: str | None = None,
        user: str | None = None,
        id: str | None = None,
    ) -> AsyncProcess:
        """Starts a command, whose output is recorded. One `id` starts once.

        `terminal` is (rows, columns), or True for 24 by 80.
        """
        body = command_body(command, id, env, workdir, user, timeout)
        body["stdin"] = stdin
        if terminal is not None and terminal is not False:
            body["terminal"] = terminal_size(terminal)
        await self._caller.call(Request("POST", "/processes", JSON_TYPE, to_json(body)))
        return self.process(body["id"])

    def process(self, id: str) -> AsyncProcess:
        """A handle on a process that any script has started. This asks the server nothing."""
        return AsyncProcess(self._caller, id)

    async def processes(self) -> builtins.list[ProcessInfo]:
        return [ProcessInfo(fields) for fields in await self._caller.get("/processes")]

    async def tunnel(self, port: int) -> AsyncTunnel:
        """A TCP connection to a port in the guest, for the caller to close. It does not resume after a cut."""
        return await self._caller.upgrade(f"/tunnels/{port:d}")

    async def info(self) -> SandboxInfo:
        return SandboxInfo(await self._caller.get(""))

    async def update(self, **options: Unpack[UpdateOptions]) -> SandboxInfo:
        return SandboxInfo(await self._caller.change("PATCH", "", update_body(options)))

    async def stop(self, grace: float | None = None) -> SandboxInfo:
        """Shuts it down, and keeps its disk. Its processes get `grace` seconds, by default 10."""
        return SandboxInfo(await self._caller.change("POST", f"/stop{query(grace=grace)}"))

    async def start(self) -> SandboxInfo:
        return SandboxInfo(await self._caller.change("POST", "/start"))

    async def suspend(self) -> SandboxInfo:
        """Saves its memory and disk, and frees the host's memory. `start` or `resume` goes on from there."""
        return SandboxInfo(await self._caller.change("POST", "/suspend"))

    async def pause(self) -> SandboxInfo:
        return SandboxInfo(await self._caller.change("POST", "/pause"))

    async def resume(self) -> SandboxInfo:
        return SandboxInfo(await self._caller.change("POST", "/resume"))

    async def fork(
        self, name: str | None = None, *, disk_only: bool = False, lease: float | None = None
    ) -> AsyncSandbox:
        """A running copy, with the same processes unless `disk_only`."""
        return await self._make(self._server, self._caller, "/fork", given(name=name, disk_only=disk_only), lease)

    async def snapshot(self, name: str, *, disk_only: bool = False) -> SnapshotInfo:
        return SnapshotInfo(await self._caller.change("POST", "/snapshot", {"name": name, "disk_only": disk_only}))

    async def commit(self, image: str, *, changes: Sequence[str] = ()) -> ImageInfo:
        """Its files as a new image. `changes` are lines such as "ENV A=b"."""
        return ImageInfo(await self._caller.change("POST", "/commit", {"image": image, "changes": changes}))

    async def remove(self) -> None:
        """Kills it, and deletes its disk."""
        await self._caller.change("DELETE", "")

    async def stats(self) -> Stats:
        return Stats(await self._caller.get("/stats"))

    async def channels(self, *, all: bool = False) -> builtins.list[ChannelInfo]:
        """The open ones, or with `all` also those that have closed, and why."""
        return [ChannelInfo(fields) for fields in await self._caller.get(f"/channels{query(all=all)}")]

    def events(self, follow: bool = False) -> AsyncIterator[Event]:
        """What has happened to it, and with `follow` also what happens until it stops."""
        return read_events(self._caller, follow)
