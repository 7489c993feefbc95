# Generated from _async/files.py by generate_sync.py. Do not edit.
"""The files of a sandbox."""

from __future__ import annotations

import builtins
import io
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Union

from .. import _trees
from .._errors import BerthError
from .._records import FileEntry
from .._seam_sync import Source, blocking, sleep
from .._wire import BYTES_TYPE, TAR_TYPE, Bytes, FileBody, Request, query
from .caller import Caller
from .input import as_bytes, blocks, check_source
from .watch import Watch

AnyPath = Union[str, os.PathLike[str]]


def _route(route: str, path: AnyPath, user: str | None, **parameters: object) -> str:
    return f"/files{route}{query(path=os.fspath(path), user=user, **parameters)}"


class Files:
    """A path may be relative to the sandbox's working folder. `user` acts in place of the sandbox's own user."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    def read(self, path: AnyPath, offset: int = 0, length: int | None = None, *, user: str | None = None) -> bytes:
        content = io.BytesIO()
        for data in self._pieces(path, offset, length, user):
            content.write(data)
        return content.getvalue()

    def read_text(
        self, path: AnyPath, *, encoding: str = "utf-8", errors: str = "strict", user: str | None = None
    ) -> str:
        content = self.read(path, user=user)
        return content.decode(encoding, errors)

    def read_chunks(
        self, path: AnyPath, offset: int = 0, length: int | None = None, *, user: str | None = None
    ) -> Iterator[bytes]:
        """Streams a file. After a cut it goes on, or fails if the file has changed."""
        for data in self._pieces(path, offset, length, user):
            yield data.tobytes()

    def write(self, path: AnyPath, data: Source, *, mode: int | None = None, user: str | None = None) -> FileEntry:
        """Makes the parents, and replaces the file once all has arrived. After a cut it starts over."""
        check_source("data", data)
        route = _route("/content", path, user, mode=mode)
        if isinstance(data, (bytes, bytearray, memoryview, str)):
            return self._put(route, as_bytes(data))
        if isinstance(data, (io.BufferedReader, io.BufferedRandom, io.BytesIO)) and data.seekable():
            return self._put(route, FileBody(data, data.tell()))
        with tempfile.TemporaryFile() as copy:
            for block in blocks(data):
                blocking(copy.write, block)
            return self._put(route, FileBody(copy, 0))

    def stat(self, path: AnyPath, *, user: str | None = None) -> FileEntry:
        return FileEntry(self._caller.get(_route("/stat", path, user)))

    def exists(self, path: AnyPath, *, user: str | None = None) -> bool:
        try:
            self.stat(path, user=user)
        except BerthError as error:
            if error.code in ("no_such_file", "wrong_file_type"):
                return False
            raise
        return True

    def list(self, path: AnyPath = ".", *, depth: int = 1, user: str | None = None) -> builtins.list[FileEntry]:
        """By name, each folder before its contents."""
        return [FileEntry(fields) for fields in self._caller.get(_route("/list", path, user, depth=depth))]

    def make_folder(self, path: AnyPath, *, mode: int | None = None, user: str | None = None) -> FileEntry:
        """Makes it and its parents, unless it is there."""
        return FileEntry(self._caller.change("POST", _route("/folder", path, user, mode=mode)))

    def move(self, path: AnyPath, to: AnyPath, *, user: str | None = None) -> FileEntry:
        return FileEntry(self._caller.change("POST", _route("/move", path, user, to=os.fspath(to))))

    def remove(self, path: AnyPath, *, recursive: bool = False, user: str | None = None) -> None:
        self._caller.change("DELETE", _route("", path, user, recursive=recursive))

    def watch(self, path: AnyPath, *, recursive: bool = False, user: str | None = None) -> Watch:
        """Gives every change that is made after it has returned."""
        return Watch(self._caller, _route("/watch", path, user, recursive=recursive))._begin()

    def upload(self, local: AnyPath, path: AnyPath, *, user: str | None = None) -> None:
        """Makes `path` a copy of a local file or folder. What a folder there has besides stays."""
        source = Path(local)
        if not source.is_dir():
            with source.open("rb") as file:
                self.write(path, file, mode=source.stat().st_mode & 0o777, user=user)
            return
        with tempfile.TemporaryFile() as archive:
            blocking(_trees.pack, source, archive)
            self._caller.call(Request("PUT", _route("/tree", path, user), TAR_TYPE, FileBody(archive, 0)))

    def download(self, path: AnyPath, local: AnyPath, *, user: str | None = None) -> None:
        """Makes `local` a copy of a file, folder or link, unless it is there as another kind. No link is followed."""
        request = Request("GET", _route("/tree", path, user))
        patience = self._caller.patience()
        while True:
            with tempfile.TemporaryFile() as archive:
                try:
                    self._save(request, archive)
                except BerthError as error:
                    sleep(patience.delay_after(error))
                    continue
                archive.seek(0)
                blocking(_trees.unpack, archive, Path(local))
                return

    def _put(self, route: str, body: Bytes | FileBody) -> FileEntry:
        return FileEntry(self._caller.call(Request("PUT", route, BYTES_TYPE, body)))

    def _save(self, request: Request, file: IO[bytes]) -> None:
        connection, _ = self._caller.open(request)
        try:
            while data := connection.read():
                blocking(file.write, data)
        finally:
            self._caller.pool.give_back(connection)

    def _pieces(self, path: AnyPath, offset: int, length: int | None, user: str | None) -> Iterator[memoryview]:
        patience = self._caller.patience()
        done = 0
        same_version = ""
        while True:
            route = _route("/content", path, user, offset=offset + done, length=length and length - done)
            try:
                connection, head = self._caller.open(Request("GET", route, same_version))
                try:
                    while data := connection.read():
                        if not done:
                            same_version = f"If-Match: {(head.get(b'etag') or b'').decode()}\r\n"
                        done += len(data)
                        patience.progressed()
                        yield data
                    return
                finally:
                    self._caller.pool.give_back(connection)
            except BerthError as error:
                sleep(patience.delay_after(error))
