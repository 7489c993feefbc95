"""The files of a sandbox."""

from __future__ import annotations

import builtins
import io
import os
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO, Union

from .. import _trees
from .._errors import BerthError
from .._records import FileEntry
from .._seam_async import AsyncSource, blocking, sleep
from .._wire import BYTES_TYPE, TAR_TYPE, Bytes, FileBody, Request, query
from .caller import AsyncCaller
from .input import as_bytes, blocks, check_source
from .watch import AsyncWatch

AnyPath = Union[str, os.PathLike[str]]


def _route(route: str, path: AnyPath, user: str | None, **parameters: object) -> str:
    return f"/files{route}{query(path=os.fspath(path), user=user, **parameters)}"


class AsyncFiles:
    """A path may be relative to the sandbox's working folder. `user` acts in place of the sandbox's own user."""

    def __init__(self, caller: AsyncCaller) -> None:
        self._caller = caller

    async def read(
        self, path: AnyPath, offset: int = 0, length: int | None = None, *, user: str | None = None
    ) -> bytes:
        content = io.BytesIO()
        async for data in self._pieces(path, offset, length, user):
            content.write(data)
        return content.getvalue()

    async def read_text(
        self, path: AnyPath, *, encoding: str = "utf-8", errors: str = "strict", user: str | None = None
    ) -> str:
        content = await self.read(path, user=user)
        return content.decode(encoding, errors)

    async def read_chunks(
        self, path: AnyPath, offset: int = 0, length: int | None = None, *, user: str | None = None
    ) -> AsyncIterator[bytes]:
        """Streams a file. After a cut it goes on, or fails if the file has changed."""
        async for data in self._pieces(path, offset, length, user):
            yield data.tobytes()

    async def write(
        self, path: AnyPath, data: AsyncSource, *, mode: int | None = None, user: str | None = None
    ) -> FileEntry:
        """Makes the parents, and replaces the file once all has arrived. After a cut it starts over."""
        check_source("data", data)
        route = _route("/content", path, user, mode=mode)
        if isinstance(data, (bytes, bytearray, memoryview, str)):
            return await self._put(route, as_bytes(data))
        if isinstance(data, (io.BufferedReader, io.BufferedRandom, io.BytesIO)) and data.seekable():
            return await self._put(route, FileBody(data, data.tell()))
        with tempfile.TemporaryFile() as copy:
            async for block in blocks(data):
                await blocking(copy.write, block)
            return await self._put(route, FileBody(copy, 0))

    async def stat(self, path: AnyPath, *, user: str | None = None) -> FileEntry:
        return FileEntry(await self._caller.get(_route("/stat", path, user)))

    async def exists(self, path: AnyPath, *, user: str | None = None) -> bool:
        try:
            await self.stat(path, user=user)
        except BerthError as error:
            if error.code in ("no_such_file", "wrong_file_type"):
                return False
            raise
        return True

    async def list(self, path: AnyPath = ".", *, depth: int = 1, user: str | None = None) -> builtins.list[FileEntry]:
        """By name, each folder before its contents."""
        return [FileEntry(fields) for fields in await self._caller.get(_route("/list", path, user, depth=depth))]

    async def make_folder(self, path: AnyPath, *, mode: int | None = None, user: str | None = None) -> FileEntry:
        """Makes it and its parents, unless it is there."""
        return FileEntry(await self._caller.change("POST", _route("/folder", path, user, mode=mode)))

    async def move(self, path: AnyPath, to: AnyPath, *, user: str | None = None) -> FileEntry:
        return FileEntry(await self._caller.change("POST", _route("/move", path, user, to=os.fspath(to))))

    async def remove(self, path: AnyPath, *, recursive: bool = False, user: str | None = None) -> None:
        await self._caller.change("DELETE", _route("", path, user, recursive=recursive))

    async def watch(self, path: AnyPath, *, recursive: bool = False, user: str | None = None) -> AsyncWatch:
        """Gives every change that is made after it has returned."""
        return await AsyncWatch(self._caller, _route("/watch", path, user, recursive=recursive))._begin()

    async def upload(self, local: AnyPath, path: AnyPath, *, user: str | None = None) -> None:
        """Makes `path` a copy of a local file or folder. What a folder there has besides stays."""
        source = Path(local)
        if not source.is_dir():
            with source.open("rb") as file:
                await self.write(path, file, mode=source.stat().st_mode & 0o777, user=user)
            return
        with tempfile.TemporaryFile() as archive:
            await blocking(_trees.pack, source, archive)
            await self._caller.call(Request("PUT", _route("/tree", path, user), TAR_TYPE, FileBody(archive, 0)))

    async def download(self, path: AnyPath, local: AnyPath, *, user: str | None = None) -> None:
        """Makes `local` a copy of a file, folder or link, unless it is there as another kind. No link is followed."""
        request = Request("GET", _route("/tree", path, user))
        patience = self._caller.patience()
        while True:
            with tempfile.TemporaryFile() as archive:
                try:
                    await self._save(request, archive)
                except BerthError as error:
                    await sleep(patience.delay_after(error))
                    continue
                archive.seek(0)
                await blocking(_trees.unpack, archive, Path(local))
                return

    async def _put(self, route: str, body: Bytes | FileBody) -> FileEntry:
        return FileEntry(await self._caller.call(Request("PUT", route, BYTES_TYPE, body)))

    async def _save(self, request: Request, file: IO[bytes]) -> None:
        connection, _ = await self._caller.open(request)
        try:
            while data := await connection.read():
                await blocking(file.write, data)
        finally:
            self._caller.pool.give_back(connection)

    async def _pieces(
        self, path: AnyPath, offset: int, length: int | None, user: str | None
    ) -> AsyncIterator[memoryview]:
        patience = self._caller.patience()
        done = 0
        same_version = ""
        while True:
            route = _route("/content", path, user, offset=offset + done, length=length and length - done)
            try:
                connection, head = await self._caller.open(Request("GET", route, same_version))
                try:
                    while data := await connection.read():
                        if not done:
                            same_version = f"If-Match: {(head.get(b'etag') or b'').decode()}\r\n"
                        done += len(data)
                        patience.progressed()
                        yield data
                    return
                finally:
                    self._caller.pool.give_back(connection)
            except BerthError as error:
                await sleep(patience.delay_after(error))
